//! The yardstick for raw speed: `pread`, CRC32C and one copy over 1,024 strands, and nothing else.
//! `bare_loop SHARDS BATCH SPAN` prints samples a second, reading up to SPAN bytes of a strand at once.

use std::os::unix::fs::FileExt;
use std::time::Instant;

use loader_core::dataset::{OpenOptions, Opened};
use loader_format::crc32c;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (batch, span): (usize, u64) = (arguments[1].parse()?, arguments[2].parse()?);
    let Opened::Streamed(stream) =
        Opened::open(&arguments[..1], &OpenOptions { stream: Some(true), ..Default::default() })?
    else {
        unreachable!()
    };
    let (mut files, mut samples) = (Vec::new(), Vec::new());
    for shard in &stream.shards {
        samples.extend(shard.entries()?.into_iter().flatten().map(|entry| (files.len(), entry)));
        files.push(std::fs::File::open(shard.origin.to_string())?);
    }
    let strands: Vec<_> = samples.chunks(samples.len().div_ceil(1024)).collect();
    let epoch = |strands: &[&[(usize, loader_format::index::Entry)]]| {
        let largest = samples.iter().map(|(_, entry)| entry.length as usize).max().unwrap_or(0);
        let (mut slot, mut held) = (vec![0; batch * largest], vec![(0, 0..0, Vec::new()); strands.len()]);
        let (mut scratch, mut rows, mut end) = (vec![0; largest], 0, 0);
        for round in 0..strands[0].len() {
            for (strand, (file, range, buffer)) in strands.iter().zip(&mut held) {
                let Some(&(shard, entry)) = strand.get(round) else { continue };
                let bytes = if span < 2 * entry.length {
                    files[shard]
                        .read_exact_at(&mut scratch[..entry.length as usize], entry.offset)
                        .map(|()| &scratch[..entry.length as usize])
                } else if *file == shard && range.contains(&entry.offset) && entry.range().end <= range.end {
                    Ok(&buffer[(entry.offset - range.start) as usize..][..entry.length as usize])
                } else {
                    buffer.resize(span as usize, 0);
                    let count = files[shard].read_at(buffer, entry.offset);
                    count
                        .map(|count| (*file, *range) = (shard, entry.offset..entry.offset + count as u64))
                        .map(|()| &buffer[..entry.length as usize])
                };
                let bytes = bytes.expect("the shards can be read");
                assert_eq!(crc32c(bytes), entry.crc);
                (rows, end) = if rows == batch { (1, 0) } else { (rows + 1, end) };
                std::hint::black_box(&mut slot)[end..][..bytes.len()].copy_from_slice(bytes);
                end += bytes.len();
            }
        }
    };
    let (start, mut epochs) = (Instant::now(), 0);
    while start.elapsed().as_secs() < 2 {
        let threads = loader_base::process::cores();
        std::thread::scope(|scope| {
            strands.chunks(strands.len().div_ceil(threads)).for_each(|ours| drop(scope.spawn(|| epoch(ours))))
        });
        epochs += 1;
    }
    println!("{}", (epochs * samples.len()) as f64 / start.elapsed().as_secs_f64());
    Ok(())
}
