//! The loop that fills a buffer, against a disk that gives as little as a script says.

use std::io;

use crate::disk::DiskFault;
use crate::disk::file::{FailedRead, fill};

const ALIGNMENT: usize = 512;
const FILE_BYTES: usize = 5000;

/// Reads `start..end` from a file whose calls first give these counts or errors, and then all that they can.
/// Returns the offset of each call.
fn read(start: usize, end: usize, script: Vec<io::Result<usize>>) -> Result<Vec<u64>, FailedRead> {
    let file: Vec<u8> = (0..FILE_BYTES).map(|at| (at % 251) as u8).collect();
    let mut script = script.into_iter();
    let mut offsets = Vec::new();
    let read_at = |out: &mut [u8], offset: u64| {
        assert!((offset as usize).is_multiple_of(ALIGNMENT) && out.len().is_multiple_of(ALIGNMENT));
        offsets.push(offset);
        let rest = &file[offset as usize..];
        let count = script.next().unwrap_or(Ok(usize::MAX))?.min(out.len()).min(rest.len());
        out[..count].copy_from_slice(&rest[..count]);
        Ok(count)
    };
    let mut out = vec![0xff; (end - start).next_multiple_of(ALIGNMENT)];
    fill(read_at, start as u64..end as u64, ALIGNMENT, &mut out)?;
    assert_eq!(out[..end - start], file[start..end]);
    Ok(offsets)
}

#[test]
fn the_files_last_block_takes_one_call() {
    assert_eq!(read(4096, FILE_BYTES, Vec::new()).unwrap(), [4096]);
}

#[test]
fn a_read_goes_on_after_a_signal_and_from_the_block_in_which_it_stopped() {
    let script = vec![Ok(1024), Err(io::ErrorKind::Interrupted.into()), Ok(700), Ok(300)];
    assert_eq!(read(512, 4000, script).unwrap(), [512, 1536, 1536, 2048, 2048]);
}

#[test]
fn a_file_that_ends_early_is_a_short_read() {
    let at_a_block = read(512, 4000, vec![Ok(1024), Ok(0)]).unwrap_err();
    assert!(matches!(at_a_block.fault, DiskFault::ShortRead { at: 1536 }), "{at_a_block:?}");
    let within_a_block = read(4096, FILE_BYTES + 1, Vec::new()).unwrap_err();
    assert!(matches!(within_a_block.fault, DiskFault::ShortRead { at: 5000 }), "{within_a_block:?}");
}

#[test]
fn an_error_says_how_far_the_read_came() {
    let failed = read(512, 4000, vec![Ok(1024), Err(io::Error::other("bad sector"))]).unwrap_err();
    assert_eq!(failed.at, 1536);
    assert!(failed.fault.to_string().starts_with("bad sector; check the disk"), "{failed:?}");
}
