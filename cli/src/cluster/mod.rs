//! A Kubernetes cluster: its public keys, and its service accounts' tokens.

mod api;
mod recent;

pub use self::api::Cluster;
pub use self::recent::RecentKeys;
