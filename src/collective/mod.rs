//! What a call is: its routing, its checks, the record that ranks compare, and its shapes and cost.
//! Nothing here launches anything.

mod call;
mod check;
mod cost;
mod counts;
mod kind;
mod operands;
mod ranks;
mod record;
mod registered;
mod request;
mod routing;
mod signature;
mod stretch;

pub use call::Call;
pub use check::{Checked, check, check_before_exchange};
pub use cost::Description;
pub use counts::{Counts, PairCounts, PeerRows, Rows};
pub use kind::Kind;
pub use operands::Operands;
pub use ranks::Ranks;
pub use record::{CallRecord, Mismatch, Site};
pub use registered::RegisteredUse;
pub use request::{Devices, Request, TensorList, check_inputs};
pub use routing::{Part, RankCall, Routing};
pub use signature::{FIELD_LIMIT, Signature};
pub use stretch::{Grouping, Step, Stretch};
