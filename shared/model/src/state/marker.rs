//! The mark on each identity's object: `keywell-<hash>-<ownership> <identity>`.
//!
//! It says whose the object is and whether it may be deleted, so both outlive the state.

use serde::{Deserialize, Serialize};

use crate::Name;

/// Tailscale cuts a description to 50 characters, and the rest of the marker takes 23.
const LABEL_LEN: usize = 27;
const PREFIX_LEN: usize = 20;

/// What becomes of an object when its identity goes. Of two opinions, the greater one is the safer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ownership {
    /// Goes with its identity.
    Owned,
    /// Stays, for as long as the manifest said so last.
    Retained,
    /// Stays, whatever a later manifest says.
    Adopted,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Marker {
    pub ownership: Ownership,
    /// The identity's name, shortened if it is long.
    pub label: Name,
}

impl Marker {
    pub fn new(identity: &Name, ownership: Ownership) -> Self {
        Self { ownership, label: Self::label(identity) }
    }

    /// `None` unless `text` is a marker with this prefix. `_` may stand for the space.
    pub fn parse(prefix: &str, text: &str) -> Option<Self> {
        let (ownership, label) = text.strip_prefix(prefix)?.split_once([' ', '_'])?;
        let ownership = match ownership {
            "-o" => Ownership::Owned,
            "-r" => Ownership::Retained,
            "-a" => Ownership::Adopted,
            _ => return None,
        };
        Some(Self { ownership, label: label.parse().ok()? })
    }

    /// Whether `text` is the marker of any issuer, in any stack.
    pub fn is_anyones(text: &str) -> bool {
        let issuer = text.get(..PREFIX_LEN).filter(|issuer| Self::is_anyones_prefix(issuer));
        issuer.is_some_and(|issuer| Self::parse(issuer, text).is_some())
    }

    /// Whether `text` is how the markers of some issuer begin.
    pub fn is_anyones_prefix(text: &str) -> bool {
        text.len() == PREFIX_LEN && text.starts_with("keywell-")
    }

    /// How a marker names an identity.
    pub fn label(identity: &Name) -> Name {
        identity.shortened(LABEL_LEN)
    }

    pub fn text(&self, prefix: &str) -> String {
        let ownership = match self.ownership {
            Ownership::Owned => 'o',
            Ownership::Retained => 'r',
            Ownership::Adopted => 'a',
        };
        format!("{prefix}-{ownership} {}", self.label)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stack::Stack;

    #[test]
    fn a_marker_fits_tailscale_and_is_read_only_by_its_issuer() {
        let [home, lab] =
            ["home", "lab"].map(|name| Stack::example().issuer_marker(&Name::literal(name)));
        let identity: Name = "x".repeat(63).parse().unwrap();
        let text = Marker::new(&identity, Ownership::Adopted).text(&home);
        assert_eq!(text.len(), 50);
        let marker = Marker::parse(&home, &text).unwrap();
        assert!(marker.label == Marker::label(&identity) && marker.ownership == Ownership::Adopted);
        assert_eq!(Marker::parse(&lab, &text), None);
        assert!(Marker::is_anyones(&text) && !Marker::is_anyones("keywell-operator for home"));
    }
}
