//! The parties' part in reading a manifest: their schemas, their own checks, and the rules that
//! span their blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use keywell_model::manifest::{Blocks, Flaw, Grant, Identity, KeySource, Manifest, Reader};
use keywell_model::state::Resource;
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason};
use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};
use strum::VariantArray;

use super::contract::{ClaimRule, Rules};
use super::{Kind, built_in_connections, info, reads_secrets};

/// The reader that knows every party.
pub fn reader() -> &'static Reader {
    static READER: LazyLock<Reader> = LazyLock::new(|| Reader::new(blocks, check));
    &READER
}

/// What these manifests, each after the name of its file, could not all have in one stack.
pub fn clashes<'a>(manifests: impl IntoIterator<Item = (&'a str, &'a Manifest)>) -> Vec<Problem> {
    let (mut holders, mut parties, mut problems) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    let mut clash =
        |message: String, hint| problems.push(Problem::new(Reason::Claimed, message, hint));
    for (file, manifest) in manifests {
        let mut rivals = BTreeSet::new();
        for what in exclusive(manifest) {
            // One clash says enough of a file that is a copy of another.
            match holders.get(&what) {
                Some(&other) if rivals.insert(other) => {
                    clash(format!("{other} and {file} both have the {what}"), "give each its own");
                }
                _ => drop(holders.entry(what).or_insert(file)),
            }
        }
        for (connection, party) in manifest.connections() {
            let (other, theirs) =
                parties.entry(connection.clone()).or_insert((file, party.clone()));
            if *theirs != party {
                let message = format!(
                    "the connection {connection} is to {theirs} in {other}, and to {party} in {file}"
                );
                clash(message, "give each party its own");
            }
        }
    }
    problems
}

/// What only one issuer of a stack can have, in words.
fn exclusive(manifest: &Manifest) -> Vec<String> {
    let Manifest { name, keys, .. } = manifest;
    let mut all = vec![format!("issuer {name}")];
    if keys.source != KeySource::External {
        all.push(format!("path `{}`", manifest.path()));
    }
    if keys.source == KeySource::Url {
        all.push(format!("key source {}", keys.connection.as_ref().unwrap_or(name)));
    }
    for (_, grant) in manifest.grants() {
        all.extend(grant.adopt.iter().map(|id| format!("object {id} at {}", grant.connection())));
        all.extend(grant.parameters.values().map(|name| format!("parameter {name}")));
    }
    all.extend(Kind::VARIANTS.iter().flat_map(|kind| (kind.checks().taken_names)(manifest)));
    all
}

/// A party's [`Rules`], without its types. A function that only reads manifests so links
/// none of the party's client.
pub(super) struct Checks {
    grant_schema: fn(&mut SchemaGenerator) -> Schema,
    shared_schema: fn(&mut SchemaGenerator) -> Option<Schema>,
    check_grant: fn(&mut Grant) -> Vec<Flaw>,
    check_manifest: fn(&Manifest) -> Vec<Flaw>,
    taken_names: fn(&Manifest) -> Vec<String>,
    pub title: fn(&Resource, Option<&str>) -> String,
    pub claim_rules: fn(&Grant) -> Vec<ClaimRule>,
}

impl Checks {
    pub(super) fn of<P: Rules>() -> Self {
        Self {
            grant_schema: SchemaGenerator::subschema_for::<Grant<P::Settings>>,
            shared_schema: P::shared_schema,
            check_grant: check_grant::<P>,
            check_manifest: P::check_manifest,
            taken_names: P::taken_names,
            title: P::title,
            claim_rules: |grant| {
                grant.parse().map(|grant| P::claim_rules(&grant.settings)).unwrap_or_default()
            },
        }
    }
}

fn blocks(generator: &mut SchemaGenerator) -> Vec<Blocks> {
    let blocks = Kind::VARIANTS.iter().map(|&kind| Blocks {
        party: kind.into(),
        description: kind.info().description,
        grant: (kind.checks().grant_schema)(generator),
        shared: (kind.checks().shared_schema)(generator),
    });
    blocks.collect()
}

fn check(manifest: &mut Manifest) -> Vec<Flaw> {
    let mut flaws = Vec::new();
    let mut taken = Taken::default();
    taken.connections.extend(built_in_connections().map(|name| (name.clone(), name)));
    for (name, identity) in &mut manifest.identities {
        let has_subject = identity.service_account.is_some() || identity.subject.is_some();
        if !has_subject && identity.grants.iter().any(|grant| info(&grant.party).federates) {
            flaws.push(Flaw::error(
                &["identities", name.as_str()],
                "it does not say whose tokens to trust",
                "add `serviceAccount: <namespace>/<name>`, or `subject`",
            ));
        }
        flaws.extend(
            check_subjects(identity).map(|flaw| flaw.within(&["identities", name.as_str()])),
        );
        flaws.extend(check_secrets(name, identity));
        let mut connections = BTreeSet::new();
        for grant in identity.grants.iter_mut() {
            let Ok(kind) = grant.party.as_str().parse::<Kind>() else { continue };
            let mut own = (kind.checks().check_grant)(grant);
            own.extend(taken.add(grant));
            if !connections.insert((grant.party.clone(), grant.connection().clone())) {
                let message =
                    format!("an earlier entry is for the connection `{}` too", grant.connection());
                own.push(Flaw::error(&[], message, "give each entry its own `connection`"));
            }
            flaws.extend(own.into_iter().map(|flaw| flaw.within(&grant.path(name))));
        }
    }
    flaws.extend(Kind::VARIANTS.iter().flat_map(|kind| (kind.checks().check_manifest)(manifest)));
    flaws
}

/// A secret lies in the stack's SSM, which no role of another account can read.
fn check_secrets(name: &Name, identity: &Identity) -> Option<Flaw> {
    let grants = || identity.grants.iter();
    let secret = grants().find(|it| info(&it.party).secret_output.is_some())?;
    let Grant { party, .. } = grants().find(|it| info(&it.party).reads_secrets)?;
    if grants().any(|it| reads_secrets(it.connection())) {
        return None;
    }
    let message =
        "its token is kept in the stack's account, where the identity has no role to read it";
    let hint = format!(
        "make `{party}` a list, and add the entry `{{}}` for a role there; or give this block an identity of its own"
    );
    Some(Flaw::error(&[], message, hint).within(&secret.path(name)))
}

/// What a party cannot take of an identity's subjects.
fn check_subjects(identity: &Identity) -> Option<Flaw> {
    let subjects = identity.subjects();
    let field = if identity.service_account.is_some() { "serviceAccount" } else { "subject" };
    let length = subjects.iter().map(|subject| subject.replace('*', "").len()).max()?;
    identity.grants.iter().find_map(|Grant { party, .. }| {
        if subjects.len() > 1 && !info(party).lists_subjects {
            let message = format!("an identity at {party} has one subject");
            let hint = format!("cover them with a `*`, or give each an identity of its own for {party}; a YAML anchor shares the block");
            return Some(Flaw::error(&[field], message, hint));
        }
        let limit = info(party).max_subject.filter(|&limit| length > limit)?;
        let message = format!("its tokens' subject has {length} bytes, and {party} takes {limit}");
        Some(Flaw::error(&[field], message, "use a shorter name, or have a `mint` rule give it a shorter subject"))
    })
}

/// Also writes the settings back with their defaults, so that a later release's cannot change what
/// a stored manifest means.
fn check_grant<P: Rules>(grant: &mut Grant) -> Vec<Flaw> {
    let parsed = match grant.parse() {
        Ok(parsed) => parsed,
        Err(problem) => return vec![Flaw::error(&[], problem.message, problem.hint)],
    };
    if let Value::Object(settings) = json!(parsed.settings) {
        grant.settings = settings;
    }
    P::check(&parsed)
}

/// What earlier grants have used, and no later one may use otherwise.
#[derive(Default)]
struct Taken {
    /// The party of each.
    connections: BTreeMap<Name, Name>,
    /// Each with its connection.
    adopted: BTreeSet<(Name, String)>,
    parameters: BTreeSet<String>,
}

impl Taken {
    fn add(&mut self, grant: &Grant) -> Vec<Flaw> {
        let mut flaws = Vec::new();
        let connection = grant.connection();
        let party = self.connections.entry(connection.clone()).or_insert(grant.party.clone());
        if *party != grant.party {
            let message = format!("`{connection}` is a connection to {party}");
            flaws.push(Flaw::error(&["connection"], message, "give each party its own"));
        }
        if let Some(id) = &grant.adopt
            && !self.adopted.insert((connection.clone(), id.clone()))
        {
            let message = "another identity adopts the same object";
            flaws.push(Flaw::error(&["adopt"], message, "give each its own"));
        }
        let outputs = info(&grant.party).outputs;
        for (field, name) in &grant.parameters {
            let path = ["parameters", field];
            let is_new = self.parameters.insert(name.clone());
            if !outputs.contains(&field.as_str()) {
                let message = format!("{} has no such output", grant.party);
                flaws.push(Flaw::error(&path, message, format!("use {}", join(outputs))));
            } else if !is_parameter_name(name) {
                let hint = "write it as /a/b, with letters, digits and `_.-`, in up to 15 levels";
                flaws.push(Flaw::error(&path, "this is not an SSM parameter name", hint));
            } else if !is_new {
                let message = format!("{name} is used twice");
                flaws.push(Flaw::error(&path, message, "give each output its own name"));
            }
        }
        flaws
    }
}

fn is_parameter_name(name: &str) -> bool {
    let is_segment = |segment: &str| {
        !segment.is_empty()
            && segment.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    };
    name.len() <= 900
        && name.matches('/').count() <= 15
        && name.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_segment))
}
