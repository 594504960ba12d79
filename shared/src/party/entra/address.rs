//! Where a federated credential is. All of it is safe as it stands in a URL.

use std::fmt;
use std::str::FromStr;

const PROVIDER: &str = "providers/Microsoft.ManagedIdentity/userAssignedIdentities";
pub(super) const CREDENTIALS: &str = "federatedIdentityCredentials";

/// In lowercase.
#[derive(
    Debug,
    Clone,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    derive_more::Display,
    serde::Serialize,
    serde_with::DeserializeFromStr,
)]
pub struct Guid(String);

/// What holds credentials. Azure ignores the case of names, so these are in lowercase.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Parent {
    ManagedIdentity {
        subscription: Guid,
        group: String,
        name: String,
    },
    /// By its client ID.
    Application(Guid),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{parent}/{name}")]
pub(crate) struct Address {
    pub(super) parent: Parent,
    pub(super) name: String,
}

impl FromStr for Guid {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_hex = text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        if is_hex && text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) {
            return Ok(Self(text.to_lowercase()));
        }
        Err("give the ID, which has the form 11111111-2222-3333-4444-555555555555")
    }
}

impl FromStr for Parent {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |name: &str| {
            let is_allowed = |c: char| c.is_alphanumeric() || "-_.()".contains(c);
            (1..=128).contains(&name.len()) && name.chars().all(is_allowed) && !name.ends_with('.')
        };
        match Vec::from_iter(text.to_lowercase().split('/'))[..] {
            [id] if let Ok(id) = id.parse() => Ok(Self::Application(id)),
            [
                "",
                "subscriptions",
                subscription,
                "resourcegroups",
                group,
                "providers",
                "microsoft.managedidentity",
                "userassignedidentities",
                name,
            ] if is_name(group) && is_name(name) => {
                let subscription = subscription.parse()?;
                Ok(Self::ManagedIdentity {
                    subscription,
                    group: group.to_owned(),
                    name: name.to_owned(),
                })
            }
            _ => Err(
                "give a managed identity's `id` from `az identity show`, or an application's client ID",
            ),
        }
    }
}

impl fmt::Display for Parent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ManagedIdentity { subscription, group, name } => {
                write!(f, "/subscriptions/{subscription}/resourceGroups/{group}/{PROVIDER}/{name}")
            }
            Self::Application(client_id) => client_id.fmt(f),
        }
    }
}

impl Parent {
    pub(super) fn title(&self) -> String {
        match self {
            Self::ManagedIdentity { group, name, .. } => format!("managed identity {group}/{name}"),
            Self::Application(client_id) => format!("application {client_id}"),
        }
    }
}

impl Address {
    /// `None` for a name that could mean something in a URL.
    pub(super) fn new(parent: &Parent, name: &str) -> Option<Self> {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        let name = match parent {
            Parent::ManagedIdentity { .. } => name.to_lowercase(),
            Parent::Application(_) => name.to_owned(),
        };
        (is_plain && (1..=120).contains(&name.len())).then(|| Self { parent: parent.clone(), name })
    }

    /// From `PARENT/NAME`, or a resource ID.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (parent, name) = text.rsplit_once('/')?;
        let parent = parent.to_lowercase();
        let kind = format!("/{}", CREDENTIALS.to_lowercase());
        Self::new(&parent.strip_suffix(&kind).unwrap_or(&parent).parse().ok()?, name)
    }

    /// It ends with what `adopt` takes.
    pub(super) fn title(&self) -> String {
        format!("Entra credential {self}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_credential_has_one_address_and_none_leaves_its_path() {
        let group = "/subscriptions/AAAAAAAA-2222-3333-4444-555555555555/resourcegroups";
        let [short, id] = ["Web/k8s".to_owned(), format!("web/{CREDENTIALS}/K8s")]
            .map(|rest| Address::parse(&format!("{group}/Prod/{PROVIDER}/{rest}")).unwrap());
        assert_eq!((&short, Address::parse(&id.to_string())), (&id, Some(short.clone())));
        for (name, rest) in
            [("..", "web/k8s"), ("a?b", "web/k8s"), ("prod", "web/k8s')"), ("prod", "web")]
        {
            assert_eq!(Address::parse(&format!("{group}/{name}/{PROVIDER}/{rest}")), None);
        }
    }
}
