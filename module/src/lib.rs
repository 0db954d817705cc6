//! `nccl.core`: arguments in, results and string errors out. 1-based numbering ends here.

mod api;
mod glue;

use std::ffi::c_int;

use mlua::ffi::lua_State;

/// # Safety
/// For Lua's `require`, in the Lua that this was built for.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn luaopen_nccl_core(raw: *mut lua_State) -> c_int {
    // SAFETY: Lua calls this with a valid state.
    unsafe { glue::open(raw) }
}
