//! The sizes of a dense, row-major tensor.

use std::fmt;

use smallvec::SmallVec;

use crate::error::Result;
use crate::refuse;

pub const MAX_DIMENSIONS: usize = 16;
/// Beyond any machine, and small enough that a count of bytes is exact in every Lua and never
/// overflows.
pub const MAX_ELEMENTS: usize = 1 << 48;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    dims: SmallVec<[usize; 4]>,
    count: usize,
}

impl Shape {
    pub fn new(dims: &[usize]) -> Result<Self> {
        if dims.len() > MAX_DIMENSIONS {
            refuse!(
                "the shape has {} dimensions, but the limit is {MAX_DIMENSIONS}",
                dims.len()
            );
        }
        // Zeros are left out, so that the limit also holds for every part of an empty shape.
        let extent = dims
            .iter()
            .try_fold(1usize, |extent, &size| extent.checked_mul(size.max(1)));
        if extent.is_none_or(|extent| extent > MAX_ELEMENTS) {
            let shape = Self {
                dims: dims.into(),
                count: 0,
            };
            refuse!("the shape {shape} has more than 2^48 elements");
        }
        Ok(Self {
            dims: SmallVec::from_slice(dims),
            count: dims.iter().product(),
        })
    }

    #[inline]
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    /// The first dimension. A scalar counts as one row.
    pub fn rows(&self) -> usize {
        self.dims.first().copied().unwrap_or(1)
    }

    /// The dimensions of one row.
    #[inline]
    pub fn row_dims(&self) -> &[usize] {
        self.dims.get(1..).unwrap_or_default()
    }

    /// The elements in one row.
    #[inline]
    pub fn row_elements(&self) -> usize {
        self.row_dims().iter().product()
    }

    /// The shape of one row. It is within the limits, since this one is.
    pub fn row(&self) -> Self {
        Self {
            dims: SmallVec::from_slice(self.row_dims()),
            count: self.row_elements(),
        }
    }

    /// This shape with `rows` as its first dimension.
    pub fn with_rows(&self, rows: usize) -> Result<Self> {
        let mut dims = SmallVec::<[usize; 4]>::from_slice(&self.dims);
        match dims.first_mut() {
            Some(first) => *first = rows,
            None => dims.push(rows),
        }
        Self::new(&dims)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.dims.iter().map(usize::to_string).collect();
        write!(f, "{{{}}}", sizes.join(", "))
    }
}
