//! Thin clients for the places where keywell keeps things.

mod bucket;
mod claims;
mod control;
mod copies;
mod kms;
mod lease;
mod listing;
mod parameters;
mod secrets;

pub(crate) use self::bucket::{Bucket, Expect, Headers, Object};
pub(crate) use self::claims::Claims;
pub(crate) use self::control::{Control, Stored};
pub(crate) use self::kms::{KeyRequest, Kms};
pub(crate) use self::lease::Lease;
pub(crate) use self::listing::{Position, Version};
pub(crate) use self::parameters::{Labels, Parameters};
pub(crate) use self::secrets::Secrets;
