//! A client of a deployed stack. It only uploads, invokes and reads: the functions decide.
//!
//! Work that needs a user's consent comes in two calls, so that the caller can ask between them.

mod apply;
mod aws;
mod connections;
mod destroy;
mod health;
mod keys;
mod mint;
mod plan;
mod revoke;
mod source;
mod stack;
mod status;
mod upload;
mod wait;

pub use self::apply::{Desired, Proposal};
pub use self::aws::aws_config;
pub use self::connections::{Existing, OwnIdentity};
pub use self::health::check_served;
pub use self::keys::retiring;
pub use self::mint::mint;
pub use self::plan::{Plan, is_failure};
pub use self::revoke::{Revocation, SignOut, exposure, key_to_revoke, sign_outs};
pub use self::source::{Source, check_takes_uploads};
pub use self::stack::{Issuer, Stack};
pub use self::upload::Receipt;
