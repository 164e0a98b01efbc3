//! Slots and pooled buffers.

use loader_base::memory::page_size;
use loader_base::pool::{Buffer, Pool};
use loader_base::ring::{Ring, Slot};

#[test]
fn a_slot_is_reused_only_after_it_is_dropped() {
    let ring = Ring::new(1 << 20);
    let first = ring.take(5000).unwrap();
    let address = first.raw().0;
    assert!((address.as_ptr() as usize).is_multiple_of(page_size()));
    let second = ring.take(5000).unwrap();
    assert_ne!(second.raw().0, address);
    drop(first);
    assert_eq!(ring.take(6000).unwrap().raw().0, address);
}

#[test]
fn spare_slots_stay_within_their_limit() {
    let ring = Ring::new(3 * page_size() as u64);
    drop((0..10).map(|_| ring.take(page_size()).unwrap()).collect::<Vec<_>>());
    assert_eq!(ring.mapped(), 3 * page_size() as u64);
}

#[test]
fn spare_slots_that_do_not_fit_make_room_for_a_new_one() {
    let ring = Ring::new(64 * page_size() as u64);
    drop((0..64).map(|_| ring.take(page_size()).unwrap()).collect::<Vec<_>>());
    let large = ring.take(60 * page_size()).unwrap();
    assert_eq!(ring.mapped(), 64 * page_size() as u64);
    drop(large);
}

#[test]
fn parts_written_on_threads_join_into_the_slot() {
    let mut parts = Ring::new(0).take(6).unwrap().split(&[1, 2, 3]);
    std::thread::scope(|scope| {
        for (value, part) in (1..).zip(&mut parts) {
            scope.spawn(move || part.bytes_mut().fill(value));
        }
    });
    assert_eq!(Slot::join(parts).ok().unwrap().bytes(), [1, 2, 2, 3, 3, 3]);
}

#[test]
fn parts_that_are_short_missing_or_out_of_order_do_not_join() {
    let changes: [fn(&mut Vec<Slot>); 3] =
        [|parts| assert!(parts[1].resize(1)), |parts| parts[1] = Slot::ordinary(2), |parts| parts.swap(1, 2)];
    for change in changes {
        let mut parts = Ring::new(0).take(6).unwrap().split(&[1, 2, 3]);
        change(&mut parts);
        assert_eq!(Slot::join(parts).err().unwrap().len(), 3);
    }
}

#[test]
fn pooled_buffers_behave_as_vectors_do() {
    let (pool, mut random) = (Pool::new(1 << 20), fastrand::Rng::with_seed(1));
    let mut live: Vec<(Buffer, Vec<u8>)> = Vec::new();
    for step in 0..2000 {
        if live.len() < 12 {
            live.push((pool.reserved(random.u64(0..200_000)).unwrap(), Vec::new()));
        }
        let at = random.usize(..live.len());
        let ((buffer, model), length) = (&mut live[at], random.usize(0..80_000));
        match random.u8(0..4) {
            0 => assert_eq!(Vec::from(std::mem::take(buffer)), live.swap_remove(at).1),
            1 => (buffer.truncate(length), model.truncate(length)).0,
            _ => {
                (
                    buffer.extend_from_slice(&vec![step as u8; length]),
                    model.resize(model.len() + length, step as u8),
                )
                    .0
            }
        }
    }
    assert!(live.iter().all(|(buffer, model)| buffer[..] == model[..]));
}

#[test]
fn a_pool_reuses_what_is_dropped() {
    let pool = Pool::new(1 << 20);
    pool.take(100_000).unwrap().fill(7);
    assert!(pool.take(100_000).unwrap().iter().all(|&byte| byte == 7));
}
