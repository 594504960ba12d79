//! A federated credential, and what its name says of whose it is.

use keywell_model::Name;
use keywell_model::change::{Action, Change};
use keywell_model::event::Trust;
use keywell_model::state::{Marker, Ownership};
use keywell_model::text::join;
use serde::{Deserialize, Serialize};

use super::address::{Address, Parent};
use super::settings::{Block, blocks};
use crate::party::contract::rest::nullable;
use crate::party::contract::{Scope, closed_subject, is_closed_subject};

/// An update replaces all of these.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Credential {
    pub(super) issuer: String,
    /// Empty in one that goes by an expression instead.
    #[serde(default, deserialize_with = "nullable")]
    pub(super) subject: String,
    pub(super) audiences: Vec<String>,
    /// `subject` is then only a word that stands for the random one.
    #[serde(skip)]
    pub(super) is_closed: bool,
}

impl Credential {
    pub(super) fn closed(&self) -> Self {
        Self { subject: "(random)".to_owned(), is_closed: true, ..self.clone() }
    }

    /// For one as Entra sent it.
    pub(super) fn concealed(self) -> Self {
        if is_closed_subject(&self.subject) { self.closed() } else { self }
    }

    pub(super) fn to_send(&self) -> Self {
        if self.is_closed {
            Self { subject: closed_subject(), ..self.clone() }
        } else {
            self.clone()
        }
    }

    /// A parent can have only one credential of which this holds.
    pub(super) fn is_for(&self, issuer: &str, subjects: &[String]) -> bool {
        self.issuer == issuer && subjects.contains(&self.subject)
    }

    pub(super) fn diff(&self, to: &Self, action: Action, address: &Address) -> Change {
        Change::new(
            action,
            format!("Entra credential {} of the {}", address.name, address.parent.title()),
        )
        .field("issuer", &self.issuer, &to.issuer)
        .field("subject", &self.subject, &to.subject)
        .field("audience", join(&self.audiences), join(&to.audiences))
    }

    pub(super) fn into_trust(self, address: &Address) -> Trust {
        let managed = Marker::is_anyones(split(&address.name).0);
        let claims = [("sub".to_owned(), vec![self.subject]), ("aud".to_owned(), self.audiences)];
        Trust {
            object: address.title(),
            issuer: self.issuer,
            claims: claims.into(),
            rights: vec![format!("those of the {}", address.parent.title())],
            managed,
            marked_for_good: managed,
            closed: self.is_closed,
            ..Trust::default()
        }
    }
}

/// The marker is the issuer's and not the connection's, since a credential can move to another.
pub(super) fn name(scope: &Scope<'_>, identity: &Name, ownership: Ownership) -> String {
    let marker = Marker::new(identity, ownership).text(&scope.stack.issuer_marker(scope.issuer));
    format!("{}_{}", marker.replace(' ', "_"), scope.connection)
}

/// A name's marker and connection.
fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('_').unwrap_or_default()
}

/// The marker that a credential would carry, if a name could follow a rename, a release or a change
/// of `deletionPolicy`. `credential` is `None` if it could not be read.
pub(super) fn marker(
    scope: &Scope<'_>,
    address: &Address,
    credential: Option<&Credential>,
) -> String {
    let id = address.to_string();
    if let Some((identity, recorded)) = scope.recorded.with_id(&id) {
        return Marker::new(identity, recorded.ownership).text(&scope.marker);
    }
    if scope.has_released(&address.title()) {
        return String::new();
    }
    let (text, made_through) = split(&address.name);
    let Some(mut marker) = Marker::parse(&scope.stack.issuer_marker(scope.issuer), text) else {
        return text.to_owned();
    };
    let wanted_by = credential.and_then(|it| wanted_by(scope, &address.parent, it));
    if wanted_by.as_ref().map_or(made_through, |it| it.grant.connection().as_str())
        != scope.connection.as_str()
    {
        return text.to_owned();
    }
    let is_asked_for = |Block { identity, parent, .. }| {
        Marker::label(identity) == marker.label && parent == address.parent
    };
    let is_expected = scope.recorded.sought.contains(&id) || scope.leads.contains(&id);
    if let Some(block) = wanted_by {
        marker.label = Marker::label(block.identity);
    } else if !is_expected && !all_blocks(scope).any(is_asked_for) {
        // It may have been released, and the record of that lost.
        marker.ownership = Ownership::Retained;
    }
    marker.text(&scope.marker)
}

/// The block that wants just this credential.
pub(super) fn wanted_by<'a>(
    scope: &Scope<'a>,
    parent: &Parent,
    credential: &Credential,
) -> Option<Block<'a>> {
    all_blocks(scope).find(|it| it.parent == *parent && credential.is_for(scope.url, &it.subjects))
}

/// The manifest's, or in a teardown the last one's.
fn all_blocks<'a>(scope: &Scope<'a>) -> impl Iterator<Item = Block<'a>> {
    scope.manifest.or(scope.last_manifest).into_iter().flat_map(blocks)
}
