//! Who can reach a URL. A token chooses what `doctor` fetches, so this also bounds that.

use std::net::{Ipv4Addr, Ipv6Addr};

use url::{Host, Url};

pub(super) fn web_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

/// A message completes "the address is …", for one that outside verifiers cannot reach.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumMessage)]
pub(super) enum Reach {
    Public,
    /// This machine, as with an emulator.
    #[strum(message = "local to one machine")]
    Loopback,
    #[strum(message = "on a private network")]
    Private,
    /// One cluster's own DNS.
    #[strum(message = "internal to the cluster")]
    Cluster,
}

impl Reach {
    pub(super) fn of(url: &Url) -> Self {
        match url.host() {
            Some(Host::Domain(name)) => Self::of_name(name.trim_end_matches('.')),
            Some(Host::Ipv4(address)) => Self::of_v4(address),
            Some(Host::Ipv6(address)) => Self::of_v6(address),
            None => Self::Private,
        }
    }

    fn of_name(name: &str) -> Self {
        let is_in = |zone: &str| name == zone || name.ends_with(&format!(".{zone}"));
        let is_api_server = matches!(name, "kubernetes" | "kubernetes.default")
            || name.starts_with("kubernetes.default.svc.");
        if is_in("localhost") {
            Self::Loopback
        } else if is_api_server || is_in("svc") || is_in("cluster.local") {
            Self::Cluster
        } else if !name.contains('.')
            || ["local", "internal", "lan", "home.arpa", "localdomain"].into_iter().any(is_in)
        {
            Self::Private
        } else {
            Self::Public
        }
    }

    fn of_v4(address: Ipv4Addr) -> Self {
        match address.octets() {
            [127, ..] => Self::Loopback,
            // The second is the space that carriers and tailnets share.
            [0, 0, 0, 0] | [100, 64..=127, ..] => Self::Private,
            _ if address.is_private() || address.is_link_local() => Self::Private,
            _ => Self::Public,
        }
    }

    fn of_v6(address: Ipv6Addr) -> Self {
        match address {
            Ipv6Addr::LOCALHOST => Self::Loopback,
            Ipv6Addr::UNSPECIFIED => Self::Private,
            _ if address.is_unique_local() || address.is_unicast_link_local() => Self::Private,
            _ => address.to_ipv4_mapped().map_or(Self::Public, Self::of_v4),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_sorted_by_who_can_reach_them() {
        for (host, reach) in [
            ("kubernetes.default.svc", Reach::Cluster),
            ("kubernetes.default.svc.cluster.local.", Reach::Cluster),
            ("kubernetes.default.svc.corp.example", Reach::Cluster),
            ("dex.auth.svc:5556", Reach::Cluster),
            ("10.0.0.5:6443", Reach::Private),
            ("100.101.1.1", Reach::Private),
            ("169.254.1.1", Reach::Private),
            ("[::ffff:192.168.1.1]", Reach::Private),
            ("[fd00::1]", Reach::Private),
            ("api.internal", Reach::Private),
            ("control-plane:6443", Reach::Private),
            ("127.0.0.1:8443", Reach::Loopback),
            ("localhost", Reach::Loopback),
            ("oidc.eks.eu-west-1.amazonaws.com", Reach::Public),
            ("oidc.svc.example.com", Reach::Public),
        ] {
            assert_eq!(Reach::of(&format!("https://{host}").parse().unwrap()), reach, "{host}");
        }
    }
}
