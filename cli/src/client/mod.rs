//! A client of a deployed stack. It only uploads, invokes and reads: the functions decide.
//!
//! Work that needs a user's consent comes in two calls, so that the caller can ask between them.

mod anywhere;
mod apply;
mod aws;
mod batch;
mod connections;
mod destroy;
mod health;
mod keys;
mod mint;
mod node;
mod plan;
mod revoke;
mod source;
mod stack;
mod status;
mod suspend;
mod upload;
mod wait;

pub use self::anywhere::SignIn;
pub use self::apply::{Desired, Intent, Proposal};
pub use self::aws::aws_config;
pub use self::batch::Proposals;
pub use self::connections::{Existing, OwnIdentity, Stored};
pub use self::health::check_served;
pub use self::keys::retiring;
pub use self::mint::mint;
pub use self::plan::{Plan, is_failure};
pub use self::revoke::{Revocation, SignOut, exposure, key_to_revoke, sign_outs};
pub use self::source::{Source, check_takes_uploads};
pub use self::stack::{Issuer, Stack};
pub use self::suspend::{Exposure, Request, check_identity, to_resume, unended};
pub use self::upload::Receipt;
