//! Thin clients for the places where keywell keeps things. They decide nothing.

mod bucket;
mod claims;
mod control;
mod lease;
mod parameters;

pub(crate) use self::bucket::{Bucket, Expect, Headers, Object, Version};
pub(crate) use self::claims::{Claim, Claims};
pub(crate) use self::control::{Control, Stored};
pub(crate) use self::lease::Lease;
pub(crate) use self::parameters::{Parameters, Sensitivity};
