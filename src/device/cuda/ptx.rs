//! The PTX in `kernels/ptx`. There is a module for each kernel and type, so that the driver
//! compiles only what a program uses.

use cudarc::driver::sys;
use once_cell::sync::OnceCell;

use super::driver::Handle;
use crate::device::DType;
use crate::device::dtype::dtype_table;

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    /// For a type with arithmetic.
    Transfer(DType),
    /// The same with a short table.
    ShortTransfer(DType),
    Update(DType),
    /// For a type with arithmetic.
    Pointwise(DType),
    Summarize(DType),
    /// From this type to any.
    Cast(DType),
    FanOut,
    Index,
}

/// The text of one module, with a NUL at its end.
macro_rules! module {
    ($source:literal, $dtype:literal) => {
        concat!(
            include_str!(concat!(
                "../../../kernels/ptx/",
                $source,
                "_",
                $dtype,
                ".ptx"
            )),
            "\0"
        )
    };
}

/// `$needs` is the role that a type must have for the kernel to be compiled for it.
macro_rules! module_for_dtype {
    (
        { $source:literal, $needs:ident, $dtype:expr }
        $(($variant:ident, $name:literal, $torch:literal, $type:ty, $category:ident, $role:ident))*
    ) => {
        match $dtype {
            $(DType::$variant => module_for_dtype!($source, $name, $needs, $role),)*
        }
    };
    ($source:literal, $name:literal, Arithmetic, Storage) => {
        unreachable!(concat!($source, ".cu is not compiled for ", $name))
    };
    ($source:literal, $name:literal, $needs:ident, $role:ident) => {
        module!($source, $name)
    };
}

impl Kernel {
    /// The kernel that is loaded with it, so that after a type's first collective none waits for a
    /// load.
    pub fn twin(self) -> Option<Self> {
        match self {
            Self::Transfer(dtype) => Some(Self::ShortTransfer(dtype)),
            Self::ShortTransfer(dtype) => Some(Self::Transfer(dtype)),
            _ => None,
        }
    }

    /// It ends with a NUL.
    #[inline(never)]
    pub fn ptx(self) -> &'static str {
        match self {
            Self::Transfer(dtype) => {
                dtype_table!([module_for_dtype] { "transfer", Arithmetic, dtype })
            }
            Self::ShortTransfer(dtype) => {
                dtype_table!([module_for_dtype] { "transfer_short", Arithmetic, dtype })
            }
            Self::Update(dtype) => dtype_table!([module_for_dtype] { "update", Storage, dtype }),
            Self::Pointwise(dtype) => {
                dtype_table!([module_for_dtype] { "pointwise", Arithmetic, dtype })
            }
            Self::Summarize(dtype) => {
                dtype_table!([module_for_dtype] { "summarize", Storage, dtype })
            }
            Self::Cast(dtype) => dtype_table!([module_for_dtype] { "cast", Storage, dtype }),
            Self::FanOut => module!("fan", "uint8"),
            Self::Index => module!("index", "uint8"),
        }
    }
}

type Function = OnceCell<Handle<sys::CUfunction>>;

/// The kernels that one GPU has loaded.
#[derive(Default)]
pub(super) struct LoadedKernels {
    transfer: [Function; DType::COUNT],
    short_transfer: [Function; DType::COUNT],
    update: [Function; DType::COUNT],
    pointwise: [Function; DType::COUNT],
    summarize: [Function; DType::COUNT],
    cast: [Function; DType::COUNT],
    fan_out: Function,
    index: Function,
}

impl LoadedKernels {
    #[inline]
    pub fn get(&self, kernel: Kernel) -> &Function {
        match kernel {
            Kernel::Transfer(dtype) => &self.transfer[dtype as usize],
            Kernel::ShortTransfer(dtype) => &self.short_transfer[dtype as usize],
            Kernel::Update(dtype) => &self.update[dtype as usize],
            Kernel::Summarize(dtype) => &self.summarize[dtype as usize],
            Kernel::Cast(dtype) => &self.cast[dtype as usize],
            Kernel::Pointwise(dtype) => &self.pointwise[dtype as usize],
            Kernel::FanOut => &self.fan_out,
            Kernel::Index => &self.index,
        }
    }
}
