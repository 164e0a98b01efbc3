//! Copies from mapped files without dying of SIGBUS.
//!
//! Touching a mapped page that its file no longer has, or that its disk cannot give, raises that signal. Our
//! handler puts zeros in the place of what a [`Guard::reading`] was reading, so that the copy ends and its
//! checksum fails. Every other SIGBUS goes on to the handler that would have had it.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst, compiler_fence};

use libc::{SIGBUS, c_int, c_void, siginfo_t};

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

thread_local! {
    /// The first address that this thread is copying from, and the one past the last.
    static COPYING: Cell<[usize; 2]> = const { Cell::new([0, 0]) };
}

/// A handler that ours has replaced. They form a list, the latest first, which is never freed.
struct Replaced {
    action: libc::sigaction,
    /// Whether this handler has already been offered the latest fault that was not ours.
    was_tried: AtomicBool,
    earlier: *const Replaced,
}

static REPLACED: AtomicPtr<Replaced> = AtomicPtr::new(ptr::null_mut());
/// The address of the latest fault that was not ours.
static FOREIGN_ADDRESS: AtomicUsize = AtomicUsize::new(0);
static PAGE_SIZE: AtomicUsize = AtomicUsize::new(0);

/// Shows that our handler was lately the first. Python's faulthandler and torch's workers install their own at
/// any time, so take a new guard for each piece of work.
#[derive(Clone, Copy)]
pub struct Guard(());

impl Guard {
    pub fn install() -> Self {
        // The handler may call only what is safe in a signal, so it gets the size from here.
        PAGE_SIZE.store(loader_base::memory::page_size(), SeqCst);
        let ours = on_bus_error as Handler as usize;
        // SAFETY: zeros are a valid `sigaction`, both pointers are to one, and the handler has the three
        // arguments that SA_SIGINFO promises.
        let action = unsafe {
            let mut new: libc::sigaction = std::mem::zeroed();
            let mut old: libc::sigaction = std::mem::zeroed();
            new.sa_sigaction = ours;
            new.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
            libc::sigaction(SIGBUS, &raw const new, &raw mut old);
            old
        };
        if action.sa_sigaction != ours {
            let earlier = REPLACED.load(SeqCst);
            REPLACED.store(
                Box::into_raw(Box::new(Replaced { action, was_tried: false.into(), earlier })),
                SeqCst,
            );
        }
        Self(())
    }

    /// Runs `read`, which gets zeros from the first page on that cannot be read.
    ///
    /// # Safety
    /// `length` bytes at `source` must lie in one mapping, whose pages may be replaced by zeros.
    #[inline]
    pub unsafe fn reading<T>(self, source: *const u8, length: usize, read: impl FnOnce() -> T) -> T {
        COPYING.with(|copying| {
            copying.set([source.addr(), source.addr() + length]);
            compiler_fence(SeqCst);
            let outcome = read();
            compiler_fence(SeqCst);
            copying.set([0, 0]);
            outcome
        })
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`. The address is used only for a fault, which has one.
    let (is_fault, address) = unsafe { ((*info).si_code > 0, (*info).si_addr().addr()) };
    let [start, end] = COPYING.get();
    if is_fault && (start..end).contains(&address) && put_zeros(address, end) {
        return;
    }
    // A handler that was installed after ours has received our fault, and raised it again. The copy will now repeat the
    // fault.
    if !is_fault && start < end {
        return;
    }

    // A handler that cannot handle a fault raises it again, or lets it repeat. It is then the next one's turn.
    if is_fault && FOREIGN_ADDRESS.swap(address, SeqCst) != address {
        replaced().for_each(|it| it.was_tried.store(false, SeqCst));
    }
    let action = replaced().find(|it| !it.was_tried.swap(true, SeqCst)).map(|it| &it.action);
    let function = action.filter(|it| ![libc::SIG_DFL, libc::SIG_IGN].contains(&it.sa_sigaction));
    // SAFETY: a handler is called as its own flags say, and `signal` and `raise` are safe in a handler.
    unsafe {
        match function {
            Some(it) if it.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, Handler>(it.sa_sigaction)(signal, info, context);
            }
            Some(it) => std::mem::transmute::<usize, extern "C" fn(c_int)>(it.sa_sigaction)(signal),
            None => {
                libc::signal(SIGBUS, libc::SIG_DFL);
                libc::raise(SIGBUS);
            }
        }
    }
}

fn replaced() -> impl Iterator<Item = &'static Replaced> {
    // SAFETY: each pointer is null, or to a `Replaced` that is never freed, and changed only atomically.
    let follow = |pointer: *const Replaced| unsafe { pointer.as_ref() };
    std::iter::successors(follow(REPLACED.load(SeqCst)), move |it| follow(it.earlier))
}

fn put_zeros(address: usize, end: usize) -> bool {
    let start = address - address % PAGE_SIZE.load(SeqCst);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: these pages belong to the mapping that is being copied, whose owner allows this.
    let zeros = unsafe { libc::mmap(start as *mut c_void, end - start, libc::PROT_READ, flags, -1, 0) };
    zeros != libc::MAP_FAILED
}
