//! An issuer's values, filled into what other tools read.

mod api_server;
mod fill;
mod quote;
mod workload;

pub use self::api_server::{Distribution, Phase};
pub use self::fill::{Workload, api_server, systemd};
pub use self::quote::yaml;
