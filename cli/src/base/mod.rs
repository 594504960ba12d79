//! What the other folders share.

mod error;
mod kubernetes;
mod party;
mod progress;
mod words;

pub use self::error::{Error, ErrorKind, Result};
pub use self::kubernetes::{ClusterId, Keys, ServiceAccount, ServiceAccounts};
pub use self::party::unknown_parties;
pub use self::progress::{Progress, Waiting};
pub use self::words::{count, moment, relative, suggest};
