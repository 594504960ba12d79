//! What every party's block in a manifest has in common.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Grants, Tenure, aws};
use crate::manifest::{Flaw, Manifest};
use crate::preview::join;
use crate::{Name, layout};

/// One identity at one party.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(deny_unknown_fields, rename = "{S}Grant")]
pub struct Grant<S> {
    /// The connection that reaches the party. Default: the party's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection: Option<Name>,
    /// The ID of an existing object to manage. It is never deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adopt: Option<String>,
    /// What happens to the object when the identity goes.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Other SSM names for the outputs, by field.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, String>,
    #[serde(flatten)]
    pub settings: S,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DeletionPolicy {
    /// Delete the object.
    #[default]
    Delete,
    /// Leave the object as it is.
    Retain,
}

/// A party's own part of its block.
pub(crate) trait Settings: Listed {
    /// The outputs that each identity gets in SSM.
    const FIELDS: &'static [&'static str];
    /// The one of those, if any, that the party stores itself and that no record may hold.
    const SECRET_FIELD: Option<&'static str> = None;
    /// Whether the party verifies the issuer's tokens.
    const FEDERATES: bool = true;

    /// Paths are relative to the block.
    fn flaws(grant: &Grant<Self>) -> Vec<Flaw>;
}

/// Implemented by the list of parties.
pub(crate) trait Listed: Sized + 'static {
    const PARTY: &'static str;

    fn of(grants: &Grants) -> Option<&Grant<Self>>;
}

/// A grant as the stage sees it, whatever its party.
pub(crate) struct GrantView<'a> {
    pub party: &'static str,
    pub connection: Name,
    pub adopt: Option<&'a str>,
    pub federates: bool,
    pub fields: &'static [&'static str],
    pub secret_field: Option<&'static str>,
    pub custom_parameters: &'a BTreeMap<String, String>,
    own_flaws: Box<dyn Fn() -> Vec<Flaw> + 'a>,
}

impl<S> Grant<S> {
    pub(super) fn tenure(&self) -> Tenure {
        match (&self.adopt, self.deletion_policy) {
            (Some(_), _) => Tenure::Adopted,
            (None, DeletionPolicy::Retain) => Tenure::Retained,
            (None, DeletionPolicy::Delete) => Tenure::Owned,
        }
    }

    pub(super) fn view(&self) -> GrantView<'_>
    where
        S: Settings,
    {
        GrantView {
            party: S::PARTY,
            connection: self.connection.clone().unwrap_or_else(|| Name::literal(S::PARTY)),
            adopt: self.adopt.as_deref(),
            federates: S::FEDERATES,
            fields: S::FIELDS,
            secret_field: S::SECRET_FIELD,
            custom_parameters: &self.parameters,
            own_flaws: Box::new(|| S::flaws(self)),
        }
    }
}

impl GrantView<'_> {
    /// The SSM name of one output.
    pub(crate) fn parameter(
        &self,
        stack: &str,
        issuer: &Name,
        identity: &Name,
        field: &str,
    ) -> String {
        let standard =
            || layout::output_parameter(stack, issuer, identity, &self.connection, field);
        self.custom_parameters.get(field).cloned().unwrap_or_else(standard)
    }
}

/// The mistakes in all party blocks, with paths from the manifest's root.
pub(crate) fn flaws(manifest: &Manifest) -> Vec<Flaw> {
    let mut all = aws::manifest_flaws(manifest);
    let (mut parameters, mut adopted) = (BTreeSet::new(), BTreeSet::new());
    let mut parties = BTreeMap::from([(aws::connection_name(), aws::AwsSettings::PARTY)]);
    for (name, identity) in &manifest.identities {
        for grant in identity.grants.iter() {
            let mut flaws = (grant.own_flaws)();
            let first_party = *parties.entry(grant.connection.clone()).or_insert(grant.party);
            if first_party != grant.party {
                let message = format!("`{}` is a connection to {first_party}", grant.connection);
                flaws.push(Flaw::new(&["connection"], message, "give each party its own"));
            }
            if grant.adopt.is_some_and(|id| !adopted.insert((grant.connection.clone(), id))) {
                flaws.push(Flaw::new(
                    &["adopt"],
                    "another identity adopts the same object",
                    "give each its own",
                ));
            }
            for (field, parameter) in grant.custom_parameters {
                let is_new = parameters.insert(parameter);
                flaws.extend(parameter_flaw(&grant, field, parameter, is_new));
            }
            let block = ["identities", name.as_str(), grant.party].map(str::to_owned);
            all.extend(flaws.into_iter().map(|flaw| Flaw {
                path: block.iter().cloned().chain(flaw.path).collect(),
                ..flaw
            }));
        }
    }
    all
}

fn parameter_flaw(grant: &GrantView<'_>, field: &str, name: &str, is_new: bool) -> Option<Flaw> {
    let is_segment = |segment: &str| {
        !segment.is_empty()
            && segment.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    };
    let is_path = name.len() <= 900
        && name.matches('/').count() <= 15
        && name.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_segment));
    let (message, hint) = if !grant.fields.contains(&field) {
        (format!("{} has no such output", grant.party), format!("use {}", join(grant.fields)))
    } else if !is_path {
        let hint = "write it as /a/b, with letters, digits and `_.-`, in up to 15 levels";
        ("this is not an SSM parameter name".to_owned(), hint.to_owned())
    } else if !is_new {
        (format!("{name} is used twice"), "give each output its own name".to_owned())
    } else {
        return None;
    };
    Some(Flaw::new(&["parameters", field], message, hint))
}

/// Checks text that goes to a party and to SSM as it stands, such as an audience.
pub(super) fn text_flaw(path: &[&str], text: &str) -> Option<Flaw> {
    // SSM refuses `{{…}}` in a value, and IAM takes nothing beyond Latin-1.
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic()) && !text.contains("{{");
    (!is_plain || !(1..=255).contains(&text.len())).then(|| {
        let hint = "use 1 to 255 printable ASCII characters, with no space and no `{{`";
        Flaw::new(path, "this value is empty, too long or not plain text", hint)
    })
}
