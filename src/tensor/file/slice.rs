//! A range of one dimension of a stored tensor, and the reading of its bytes.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;

use crate::device::cpu;
use crate::error::Result;
use crate::refuse;
use crate::tensor::Shape;

/// Reading through a gap of up to this many bytes costs less than a system call to skip it.
const SHORT_GAP_BYTES: usize = 4 << 10;
/// How much is read at once where gaps are short.
const READ_AHEAD_BYTES: usize = 64 << 10;
/// What one thread takes of a long read. One core copies from the page cache at a tenth of the
/// speed of a GPU's link.
const PIECE_BYTES: usize = 512 << 10;

/// `count` positions of `dimension`, from `first`.
#[derive(Clone, Copy)]
pub struct Slice {
    pub dimension: usize,
    pub first: usize,
    pub count: usize,
}

impl Slice {
    /// Its shape, out of `whole`.
    pub(super) fn shape(self, whole: &Shape) -> Result<Shape> {
        let mut sizes = whole.dims().to_vec();
        let size = sizes[self.dimension];
        if self.first.saturating_add(self.count) > size {
            refuse!(
                "a count of {} from {} is out of range: dimension {} of the shape {whole} has {size}",
                self.count,
                self.first + 1,
                self.dimension + 1
            );
        }
        sizes[self.dimension] = self.count;
        Shape::new(&sizes)
    }
}

/// Gives the bytes of a tensor or of its slice, in order. A slice is a *run* of bytes for each
/// position of the dimensions before its own, with equal *gaps* between them:
///
/// ```text
/// columns 2 and 3 of {3, 4}      . x x . . x x . . x x .
///                                  run gap
/// ```
pub(super) struct Runs<'a> {
    reader: BufReader<Cursor<'a>>,
    run_bytes: usize,
    gap_bytes: usize,
    /// What is yet to be read of the current run.
    left_bytes: usize,
}

impl<'a> Runs<'a> {
    /// For a tensor whose data begins at `start`, and a slice that fits it.
    pub fn new(
        file: &'a File,
        start: u64,
        shape: &Shape,
        element_bytes: usize,
        slice: Option<Slice>,
    ) -> Self {
        let mut position = start;
        let mut run_bytes = shape.count() * element_bytes;
        let mut gap_bytes = 0;
        if let Some(slice) = slice
            && slice.count < shape.dims()[slice.dimension]
        {
            let inner_sizes = &shape.dims()[slice.dimension + 1..];
            let step_bytes = inner_sizes.iter().product::<usize>() * element_bytes;
            position += (slice.first * step_bytes) as u64;
            run_bytes = slice.count * step_bytes;
            gap_bytes = (shape.dims()[slice.dimension] - slice.count) * step_bytes;
        }
        let has_short_gaps = (1..=SHORT_GAP_BYTES).contains(&gap_bytes);
        let read_ahead = if has_short_gaps { READ_AHEAD_BYTES } else { 0 };
        Self {
            reader: BufReader::with_capacity(read_ahead, Cursor { file, position }),
            run_bytes,
            gap_bytes,
            left_bytes: run_bytes,
        }
    }

    /// Reads the next bytes, of which there are that many.
    pub fn fill(&mut self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.left_bytes == 0 {
                self.reader.seek_relative(self.gap_bytes as i64)?;
                self.left_bytes = self.run_bytes;
            }
            let (piece, rest) = bytes.split_at_mut(self.left_bytes.min(bytes.len()));
            self.reader.read_exact(piece)?;
            self.left_bytes -= piece.len();
            bytes = rest;
        }
        Ok(())
    }
}

/// A position in a file. The file's own is shared with forked processes, and costs a system call to
/// move.
struct Cursor<'a> {
    file: &'a File,
    position: u64,
}

impl Cursor<'_> {
    /// Fills all of `bytes`, on several threads.
    fn read_in_pieces(&self, bytes: &mut [u8]) -> io::Result<usize> {
        let length = bytes.len();
        let pieces = Mutex::new(bytes.chunks_mut(PIECE_BYTES).enumerate());
        let outcome = Mutex::new(Ok(length));
        cpu::spread(length.div_ceil(PIECE_BYTES), 2 * length, &|_| {
            let (index, piece) = pieces.lock().next().expect("a piece for each task");
            let position = self.position + (index * PIECE_BYTES) as u64;
            if let Err(cause) = (Cursor { position, ..*self }).read_exact(piece) {
                *outcome.lock() = Err(cause);
            }
        });
        outcome.into_inner()
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = if bytes.len() > PIECE_BYTES {
            self.read_in_pieces(bytes)?
        } else {
            self.file.read_at(bytes, self.position)?
        };
        if count == 0 && !bytes.is_empty() {
            return Err(io::Error::other("it has been cut off since it was opened"));
        }
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(distance) = target else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        self.position = self.position.saturating_add_signed(distance);
        Ok(self.position)
    }
}
