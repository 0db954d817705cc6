//! The table of element types, and what follows from it.
//!
//! `docs/dev/extending.md` has the steps to add a type.

use std::fmt;

use super::element::Element;
use super::{Op, Scalar};
use crate::error::Result;
use crate::refuse;

/// Calls a macro with some arguments, and then every row of the table.
///
/// A row is a variant of [`DType`], its name in Lua and in the kernels, its word in Torch7's class
/// names, its Rust type, its [`Category`] and its [`Role`]. `scripts/generate-ptx` reads the rows
/// too, one to a line. A row's position is the type's code, which kernels and other ranks are sent.
macro_rules! dtype_table {
    ([$($callback:tt)*] $arguments:tt) => {
        $($callback)*! {
            $arguments
            (I8, "int8", "Char", i8, Signed, Arithmetic)
            (U8, "uint8", "Byte", u8, Unsigned, Arithmetic)
            (I32, "int32", "Int", i32, Signed, Arithmetic)
            (U32, "uint32", "UInt", u32, Unsigned, Arithmetic)
            (I64, "int64", "Long", i64, Signed, Arithmetic)
            (U64, "uint64", "ULong", u64, Unsigned, Arithmetic)
            (F16, "float16", "Half", half::f16, Float, Arithmetic)
            (BF16, "bfloat16", "BFloat16", half::bf16, Float, Arithmetic)
            (F32, "float32", "Float", f32, Float, Arithmetic)
            (F64, "float64", "Double", f64, Float, Arithmetic)
            (Bool, "bool", "Bool", $crate::device::element::Bool, Boolean, Storage)
            (I16, "int16", "Short", i16, Signed, Storage)
            (U16, "uint16", "UShort", u16, Unsigned, Storage)
            (E4M3, "float8_e4m3fn", "Float8E4M3FN", $crate::device::element::E4M3, Float, Storage)
            (E5M2, "float8_e5m2", "Float8E5M2", $crate::device::element::E5M2, Float, Storage)
        }
    };
}
pub(super) use dtype_table;

/// Evaluates `$body` with `$alias` as the Rust type of a [`DType`].
macro_rules! with_element {
    ($dtype:expr, $alias:ident => $body:expr) => {
        $crate::device::dtype::dtype_table!(
            [$crate::device::dtype::match_element] { $dtype, $alias, $body }
        )
    };
}
pub(super) use with_element;

/// The body of `with_element`, given the table.
macro_rules! match_element {
    (
        { $dtype:expr, $alias:ident, $body:expr }
        $(($variant:ident, $name:literal, $torch:literal, $type:ty, $category:ident, $role:ident))*
    ) => {
        match $dtype {
            $($crate::device::DType::$variant => {
                type $alias = $type;
                $body
            })*
        }
    };
}
pub(super) use match_element;

/// As `with_element`, for the loops that compute, which are not compiled for storage types. Of
/// those only `bool` passes the checks, and it reduces as its bytes do.
macro_rules! with_arithmetic_element {
    ($dtype:expr, $alias:ident => $body:expr) => {
        $crate::device::dtype::dtype_table!(
            [$crate::device::dtype::match_arithmetic_element] { $dtype, $alias, $body }
        )
    };
}
pub(super) use with_arithmetic_element;

/// The body of `with_arithmetic_element`, given the table.
macro_rules! match_arithmetic_element {
    (
        { $dtype:expr, $alias:ident, $body:expr }
        $(($variant:ident, $name:literal, $torch:literal, $type:ty, $category:ident, $role:ident))*
    ) => {
        match $dtype {
            $($crate::device::DType::$variant => {
                $crate::device::dtype::match_arithmetic_element!(
                    $category $role $type, $alias, $body
                )
            })*
        }
    };
    ($category:ident Arithmetic $type:ty, $alias:ident, $body:expr) => {{
        type $alias = $type;
        $body
    }};
    (Boolean Storage $type:ty, $alias:ident, $body:expr) => {{
        type $alias = u8;
        $body
    }};
    ($category:ident Storage $type:ty, $alias:ident, $body:expr) => {
        unreachable!("the checks refuse arithmetic on a storage type")
    };
}
pub(super) use match_arithmetic_element;

/// What can be done with a type.
#[derive(PartialEq)]
enum Role {
    Arithmetic,
    /// It is held, cast and moved. NCCL has no reduction for it, so no transport has.
    Storage,
}

/// What sort of value a type holds.
enum Category {
    Signed,
    Unsigned,
    Float,
    Boolean,
}

macro_rules! define_dtype {
    (
        {}
        $(($variant:ident, $name:literal, $torch:literal, $type:ty, $category:ident, $role:ident))*
    ) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::FromRepr)]
        #[repr(u8)]
        pub enum DType {
            $($variant,)*
        }

        impl DType {
            pub const COUNT: usize = [$($name),*].len();
            pub const ALL: [Self; Self::COUNT] = [$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The word in Torch7's class names.
            pub fn torch_name(self) -> &'static str {
                match self {
                    $(Self::$variant => $torch,)*
                }
            }

            /// Bytes in one element.
            #[inline]
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }

            fn category(self) -> Category {
                match self {
                    $(Self::$variant => Category::$category,)*
                }
            }

            #[inline]
            pub fn has_arithmetic(self) -> bool {
                match self {
                    $(Self::$variant => Role::$role == Role::Arithmetic,)*
                }
            }
        }
    };
}
dtype_table!([define_dtype] {});

impl DType {
    pub fn is_integer(self) -> bool {
        matches!(self.category(), Category::Signed | Category::Unsigned)
    }

    pub fn is_float(self) -> bool {
        matches!(self.category(), Category::Float)
    }

    #[inline]
    pub fn check_arithmetic(self) -> Result<()> {
        if !self.has_arithmetic() {
            refuse!("{self} has no arithmetic: {}", self.cast_advice());
        }
        Ok(())
    }

    #[inline]
    pub fn check_reduces_by(self, op: Op) -> Result<()> {
        if self.has_arithmetic() {
            return Ok(());
        }
        if self != Self::Bool {
            refuse!("{self} cannot be reduced: {}", self.cast_advice());
        }
        match op {
            Op::Min | Op::Max => Ok(()),
            Op::Sum | Op::Prod | Op::Avg => refuse!(
                "bool is reduced only by min and max: for {}, {}",
                op.name(),
                self.cast_advice()
            ),
        }
    }

    /// Names a type with arithmetic that holds every value of this storage type.
    #[cold]
    fn cast_advice(self) -> String {
        let wider = if self.is_float() {
            Self::F32
        } else {
            Self::I32
        };
        format!("cast it first, with to{{dtype='{wider}'}}")
    }

    /// The lowest and highest values of a type that is not a float.
    fn range(self) -> Option<(i128, i128)> {
        let bits = 8 * self.size();
        match self.category() {
            Category::Signed => Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
            Category::Unsigned => Some((0, (1 << bits) - 1)),
            Category::Boolean => Some((0, 1)),
            Category::Float => None,
        }
    }

    /// `value` in the form that this type takes, unless that would change an integer.
    pub fn admit(self, value: Scalar) -> Result<Scalar> {
        let Some((low, high)) = self.range() else {
            return match value {
                Scalar::Whole(whole) if whole as f64 as i128 != whole => {
                    refuse!(
                        "is {whole}, which would be rounded on its way to {self}, \
                         since no float64 equals it"
                    )
                }
                Scalar::Whole(_) | Scalar::Real(_) => Ok(Scalar::Real(value.real())),
            };
        };
        match value.whole() {
            Some(whole) if (low..=high).contains(&whole) => Ok(Scalar::Whole(whole)),
            _ => refuse!("is {value}, but {self} holds whole numbers from {low} to {high}"),
        }
    }

    /// Writes an admitted value into the bytes of one element.
    pub fn encode(self, value: Scalar, bytes: &mut [u8]) {
        with_element!(self, E => bytes.copy_from_slice(bytemuck::bytes_of(&E::from_scalar(value))));
    }

    /// The value that an element of this type holds of it.
    pub fn round(self, value: Scalar) -> Scalar {
        with_element!(self, E => E::from_scalar(value).to_scalar())
    }

    pub fn decode(self, bytes: &[u8]) -> Scalar {
        with_element!(self, E => bytemuck::pod_read_unaligned::<E>(bytes).to_scalar())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_types_own_code_converts_to_it() {
        for dtype in DType::ALL {
            assert_eq!(DType::from_repr(dtype as u8), Some(dtype));
        }
        assert_eq!(DType::from_repr(DType::COUNT as u8), None);
    }

    #[test]
    fn an_integer_is_never_changed_on_its_way_in() {
        assert!(DType::U8.admit(Scalar::Real(256.0)).is_err());
        assert!(DType::I32.admit(Scalar::Real(1.5)).is_err());
        assert!(DType::I64.admit(Scalar::Real(2f64.powi(63))).is_err());
        assert!(DType::I64.admit(Scalar::Real(f64::NAN)).is_err());
        assert!(DType::F64.admit(Scalar::Whole((1 << 53) + 1)).is_err());
        assert_eq!(
            DType::U64.admit(Scalar::Real(2f64.powi(63))).unwrap(),
            Scalar::Whole(1 << 63)
        );
    }
}
