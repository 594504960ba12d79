//! A workload identity provider, and the edits that keywell makes to its own.

use std::collections::BTreeMap;

use keywell_model::state::Marker;
use serde::{Deserialize, Serialize};

use super::attribute::{self, Attribute};
use super::pool::State;

pub(super) const SUBJECT: (&str, &str) = ("google.subject", "assertion.sub");
pub(super) const CUSTOM: &str = "attribute.";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Provider {
    #[serde(skip_serializing)]
    pub(super) name: String,
    #[serde(skip_serializing)]
    pub(super) state: State,
    #[serde(skip_serializing)]
    pub(super) disabled: bool,
    pub(super) attribute_mapping: BTreeMap<String, String>,
    pub(super) attribute_condition: String,
    pub(super) oidc: Oidc,
}

/// Whose tokens a provider takes. Empty in one for AWS or SAML.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Oidc {
    pub issuer_uri: String,
    /// With none, the audience is the provider's own name.
    pub allowed_audiences: Vec<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    jwks_json: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    discovery_uri: String,
}

/// Identities share the provider, so each write says only what it changes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Edit {
    /// Takes the tokens of the issuer at this URL, and of no other.
    Trust(String),
    /// Closes each attribute that has a marker.
    CloseAll,
    /// Sets the attribute with this key, or takes it out.
    Map(String, Option<Attribute>),
}

impl Provider {
    pub(super) fn id(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    /// Any issuer's, in any stack.
    pub(super) fn is_keywells(&self) -> bool {
        Marker::is_anyones_prefix(self.id())
    }

    /// Those of identities, by key, each with its expression.
    fn expressions(&self) -> impl Iterator<Item = (&str, &String)> {
        let custom = self.attribute_mapping.iter();
        let custom = custom.filter_map(|(name, it)| Some((name.strip_prefix(CUSTOM)?, it)));
        custom.filter(|(key, _)| attribute::is_key(key))
    }

    pub(super) fn attributes(&self) -> impl Iterator<Item = (&str, Attribute)> {
        self.expressions().map(|(key, expression)| (key, Attribute::parse(expression, self.id())))
    }

    /// The keys of `own`'s attributes to which this provider could give `own`'s value. Principals
    /// name the pool, so its tokens could then pass for those identities.
    pub(super) fn forgeries_of<'a>(&'a self, own: &'a Self) -> impl Iterator<Item = &'a str> {
        let is_forged = |&(key, expression): &(&str, &String)| {
            own.expressions().any(|(known, _)| known == key)
                && Attribute::parse(expression, self.id()).expression(self.id()) != *expression
        };
        self.expressions().filter(is_forged).map(|(key, _)| key)
    }

    pub(super) fn custom_count(&self) -> usize {
        self.attribute_mapping.keys().filter(|name| name.starts_with(CUSTOM)).count()
    }

    /// Whatever the edit, the condition follows the attributes.
    pub(super) fn edited(&self, edit: &Edit) -> Self {
        let mut new = self.clone();
        match edit {
            Edit::Trust(url) => {
                new.oidc = Oidc { issuer_uri: url.clone(), ..Oidc::default() };
                new.attribute_mapping.insert(SUBJECT.0.to_owned(), SUBJECT.1.to_owned());
            }
            Edit::CloseAll => {
                for (key, attribute) in self.attributes().filter(|(_, it)| !it.marker.is_empty()) {
                    new.map(key, Some(&attribute.closed()));
                }
            }
            Edit::Map(key, attribute) => new.map(key, attribute.as_ref()),
        }
        let restriction = attribute::restriction(&self.attribute_condition);
        new.attribute_condition =
            attribute::condition(new.expressions().map(|(key, _)| key), restriction.as_deref());
        new
    }

    fn map(&mut self, key: &str, attribute: Option<&Attribute>) {
        let name = format!("{CUSTOM}{key}");
        match attribute.map(|it| it.expression(self.id())) {
            Some(expression) => self.attribute_mapping.insert(name, expression),
            None => self.attribute_mapping.remove(&name),
        };
    }

    /// The paths of the fields that differ.
    pub(super) fn update_mask(&self, to: &Self) -> Vec<&'static str> {
        let (old, new) = (&self.oidc, &to.oidc);
        let fields = [
            ("attributeMapping", self.attribute_mapping != to.attribute_mapping),
            ("attributeCondition", self.attribute_condition != to.attribute_condition),
            ("oidc.issuerUri", old.issuer_uri != new.issuer_uri),
            ("oidc.allowedAudiences", old.allowed_audiences != new.allowed_audiences),
            ("oidc.jwksJson", old.jwks_json != new.jwks_json),
            ("oidc.discoveryUri", old.discovery_uri != new.discovery_uri),
        ];
        fields.into_iter().filter_map(|(path, differs)| differs.then_some(path)).collect()
    }
}
