//! Where things lie in the control bucket and in SSM.

use percent_encoding::percent_decode_str;

use crate::Name;

/// An object under `input/<issuer>/`. `Display` gives its path there, as the status names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Input<'a> {
    #[strum(to_string = "manifest.yaml")]
    Manifest,
    /// A source of public keys.
    #[strum(to_string = "keys/{0}")]
    Keys(&'a str),
    /// The fingerprint of a key to revoke.
    #[strum(to_string = "revoke/{0}")]
    Revoke(&'a str),
    /// The ID of a request to rotate.
    #[strum(to_string = "rotate/{0}")]
    Rotate(&'a str),
    /// The name of a suspension, after `<identity>/` if it stops only that. It holds the reason.
    #[strum(to_string = "suspend/{0}")]
    Suspend(&'a str),
    /// The name of a suspension that is over.
    #[strum(to_string = "resume/{0}")]
    Resume(&'a str),
    /// Holds the version ID of a manifest whose removals are meant.
    Confirm,
    /// A connection at which nothing can be removed any more.
    #[strum(to_string = "abandon/{0}")]
    Abandon(&'a str),
    /// Holds the issuer's `uid`.
    Destroy,
}

impl<'a> Input<'a> {
    pub fn parse(path: &'a str) -> Option<Self> {
        match path.split_once('/') {
            None if path == "manifest.yaml" => Some(Self::Manifest),
            None if path == "confirm" => Some(Self::Confirm),
            None if path == "destroy" => Some(Self::Destroy),
            Some(("keys", source)) => Some(Self::Keys(source)),
            Some(("revoke", fingerprint)) => Some(Self::Revoke(fingerprint)),
            Some(("rotate", request)) => Some(Self::Rotate(request)),
            Some(("suspend", request)) => Some(Self::Suspend(request)),
            Some(("resume", name)) => Some(Self::Resume(name)),
            Some(("abandon", connection)) => Some(Self::Abandon(connection)),
            _ => None,
        }
    }

    /// Whether it withdraws trust or restores it, and so outlasts a teardown.
    pub fn is_lasting(self) -> bool {
        matches!(self, Self::Revoke(_) | Self::Suspend(_) | Self::Resume(_))
    }

    pub fn key(self, issuer: &Name) -> String {
        format!("{}{self}", input_prefix(issuer))
    }
}

pub const INPUT_PREFIX: &str = "input/";
/// Copies of what `state/` holds and no input can bring back.
pub const RECOVERY_PREFIX: &str = "recovery/keyring/";
pub const STATUS_PREFIX: &str = "status/";
/// The output of an issuer as a whole that the status shows as `providerArn`.
pub const PROVIDER_ARN: &str = "provider-arn";

pub fn input_prefix(issuer: &Name) -> String {
    format!("{INPUT_PREFIX}{issuer}/")
}

/// A key that sorts after the manifest and the key files, and before every lasting input.
pub fn before_lasting_inputs(issuer: &Name) -> String {
    format!("{}r", input_prefix(issuer))
}

pub fn recovery_key(issuer: &Name) -> String {
    format!("{RECOVERY_PREFIX}{issuer}.json")
}

/// The issuer that a key, or a listed prefix, under `prefix` belongs to.
pub fn issuer_of(prefix: &str, key: &str) -> Option<Name> {
    let rest = key.strip_prefix(prefix)?;
    let name = match rest.split_once('/') {
        Some((folder, _)) => folder,
        None if prefix == INPUT_PREFIX => return None,
        None => rest.strip_suffix(".json")?,
    };
    name.parse().ok()
}

/// A key as S3 writes it in a listing or an event.
pub fn decode_key(key: &str) -> String {
    percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned()
}

/// In this function and those below, `stack` is the stack's `Name` parameter.
pub fn connection_parameter(stack: &str, connection: &Name) -> String {
    format!("{}/{connection}", connections_path(stack))
}

pub fn key_source_parameter(stack: &str, connection: &Name) -> String {
    format!("{}/{connection}", key_sources_path(stack))
}

pub fn connections_path(stack: &str) -> String {
    format!("/{stack}/connections")
}

pub fn key_sources_path(stack: &str) -> String {
    format!("/{stack}/key-sources")
}

pub fn issuers_path(stack: &str) -> String {
    format!("/{stack}/issuers")
}

pub fn issuer_parameters(stack: &str, issuer: &Name) -> String {
    format!("{}/{issuer}", issuers_path(stack))
}

/// Where a suspension in force is noted, so that it outlasts the control bucket.
pub fn suspensions_path(stack: &str, issuer: &Name) -> String {
    format!("{}/suspensions", issuer_parameters(stack, issuer))
}

/// Where the `expireAfter` in force is noted, so that lost state does not confirm a shorter one.
pub fn expiry_parameter(stack: &str, issuer: &Name) -> String {
    format!("{}/expire-after", issuer_parameters(stack, issuer))
}

/// An output of the issuer as a whole. Those at a party's usual connection lie directly under it.
pub fn shared_parameter(
    stack: &str,
    issuer: &Name,
    party: &Name,
    connection: &Name,
    field: &str,
) -> String {
    let root = issuer_parameters(stack, issuer);
    if connection == party {
        format!("{root}/{field}")
    } else {
        format!("{root}/connections/{connection}/{field}")
    }
}

pub fn mint_url_parameter(stack: &str) -> String {
    format!("/{stack}/mint-url")
}

pub fn identity_parameters(stack: &str, issuer: &Name, identity: &Name) -> String {
    format!("{}/identities/{identity}", issuer_parameters(stack, issuer))
}

/// The identity and the connection in the name of an output under an issuer's `path`.
pub fn owner_of_output(path: &str, name: &str) -> Option<(Name, Name)> {
    let mut parts = name.strip_prefix(path)?.strip_prefix("/identities/")?.split('/');
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}

pub fn output_parameter(
    stack: &str,
    issuer: &Name,
    identity: &Name,
    connection: &Name,
    field: &str,
) -> String {
    format!("{}/{connection}/{field}", identity_parameters(stack, issuer, identity))
}
