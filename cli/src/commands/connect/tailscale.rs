use std::collections::{BTreeMap, BTreeSet};

use keywell::base::{Error, Progress, Result};
use keywell::client::OwnIdentity;
use keywell_model::event::Access;
use keywell_model::text::join;
use keywell_model::{Problem, Reason};
use keywell_shared::party::tailscale::{TailscaleConnection, TailscaleSettings, has_scope};
use keywell_shared::party::{self, Kind};
use serde::Serialize;
use serde_json::json;

use super::draft::{PartyArgs, parse_url};
use crate::commands::common::{Context, files};
use crate::ui::{Text, spans};

const CONSOLE: &str = "https://console.tailscale.com/admin/settings/trust-credentials";
/// The one tag of keywell's own credential. With several, it could grant only all of them at once.
const OWN_TAG: &str = "tag:keywell";

/// Connect a tailnet
///
/// A Tailscale credential can grant only the scopes that it has and the tags that it owns. With
/// `-f`, this works out which those are, and refuses a credential that lacks any.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell connect tailscale -f home.yaml                 # says what to create, and asks for its ID
  keywell connect tailscale -f home.yaml --print-setup
  keywell connect tailscale -f home.yaml --client-id ID
  keywell connect tailscale -f home.yaml --client-id ID --with-secret < secret.txt")]
pub(crate) struct Args {
    /// The client ID of keywell's own credential
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// That credential is an OAuth client; read its secret from a prompt or stdin
    #[arg(long)]
    with_secret: bool,
    /// Let keywell add missing `tagOwners` to the tailnet policy, not only report them. Not for a
    /// policy that is kept in Git or Terraform, which would undo that
    #[arg(long)]
    edit_policy: bool,
    /// Print what to create in Tailscale, and store nothing
    #[arg(long, conflicts_with = "client_id")]
    print_setup: bool,
    /// The audience of keywell's own credential, if Tailscale did not generate it
    #[arg(long, conflicts_with = "with_secret")]
    audience: Option<String>,
    /// Tailscale's API
    #[arg(long, default_value = "https://api.tailscale.com", value_parser = parse_url)]
    url: String,
    #[command(flatten)]
    party: PartyArgs,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<()> {
    let ui = &context.ui;
    let draft = args.party.draft::<TailscaleSettings>(ui, Kind::Tailscale)?;
    let uses = Vec::from_iter(draft.uses.iter().map(|grant| grant.settings.clone()));
    let needs = Needs::of(&uses, args.edit_policy);
    let stack = context.stack().await?;
    let own = if args.with_secret { None } else { Some(stack.own_identity().await?) };
    let setup = needs.setup(own, args.audience.clone());
    if args.print_setup {
        return ui.show(&setup, setup.render());
    }

    let client_id = args.client_id.clone().or_else(|| {
        ui.tell(setup.render());
        ui.ask("Its client ID:")
    });
    let client_id = client_id.filter(|id| !id.is_empty()).ok_or_else(|| {
        Error::usage("no client ID was given", "create that credential, and pass --client-id")
    })?;
    let mut settings = TailscaleConnection {
        url: args.url.clone(),
        ca_pem: draft.ca_pem.clone(),
        client_id: Some(client_id),
        client_secret: None,
        edit_policy: args.edit_policy,
        audience: args.audience.clone(),
    };
    let access = if args.with_secret {
        settings.client_secret = Some(files::read_secret(files::STDIN.as_ref(), "client secret")?);
        party::check(context.http().await?, &draft.with(&settings)).await?
    } else {
        stack.try_out(&draft.with(&settings), &draft.uses, ui).await?.map_err(|problem| match problem.reason {
            Reason::Denied | Reason::Refused => problem.with_hint(
                "compare the credential with --print-setup; for an OAuth client, pass --with-secret",
            ),
            _ => problem,
        })?
    };
    for warning in needs.check(&access)? {
        ui.warn(&warning);
    }
    draft.store(context, &settings).await
}

/// What the manifests ask of keywell's own credential.
struct Needs {
    scopes: BTreeSet<String>,
    /// Tailscale's console insists on these beside a `policy_file` scope; its API may not.
    companions: &'static [&'static str],
    /// Each tag to grant, with the tags that the manifests say own it.
    tags: TagOwners,
    /// The tags of each identity.
    tag_sets: Vec<BTreeSet<String>>,
    /// The manifests' `tagOwners`, unless keywell may add them itself.
    entries: TagOwners,
}

type TagOwners = BTreeMap<String, BTreeSet<String>>;

impl Needs {
    fn of(uses: &[TailscaleSettings], edits_policy: bool) -> Self {
        let owners = || uses.iter().flat_map(|each| &each.tag_owners);
        let (scope, companions): (_, &[_]) = if edits_policy {
            (Some("policy_file"), &["devices:core:read", "devices:posture_attributes"])
        } else if owners().next().is_some() {
            (Some("policy_file:read"), &["devices:core:read", "devices:posture_attributes:read"])
        } else {
            (None, &[])
        };
        let own = scope.into_iter().chain(["federated_keys"]).map(str::to_owned);
        let scopes =
            uses.iter().flat_map(|each| each.scopes.iter().flatten().cloned()).chain(own).collect();
        let tag_sets = Vec::from_iter(uses.iter().filter_map(|each| each.tags.clone()));
        let tags = tag_sets.iter().flatten().map(|tag| {
            let listed = owners().filter(|(owned, _)| *owned == tag).flat_map(|(_, owners)| owners);
            (tag.clone(), listed.filter(|owner| owner.starts_with("tag:")).cloned().collect())
        });
        let mut entries = TagOwners::new();
        if !edits_policy {
            for (tag, owners) in owners() {
                entries.entry(tag.clone()).or_default().extend(owners.iter().cloned());
            }
        }
        Self { scopes, companions, tags: tags.collect(), tag_sets, entries }
    }

    fn setup(&self, own: Option<OwnIdentity>, audience: Option<String>) -> Setup {
        let mut scopes = self.scopes.clone();
        scopes.extend(self.companions.iter().map(|&scope| scope.to_owned()));
        let all = scopes.clone();
        scopes.retain(|scope| scope.strip_suffix(":read").is_none_or(|wider| !all.contains(wider)));
        let (issuer, subject) = own.map(|own| (own.issuer, own.subject)).unzip();
        let tags = BTreeSet::from_iter((!self.tags.is_empty()).then(|| OWN_TAG.to_owned()));
        let mut tag_owners = self.entries.clone();
        for tag in self.tags.keys().chain(&tags) {
            let owner = if tag == OWN_TAG { "autogroup:admin" } else { OWN_TAG };
            tag_owners.entry(tag.clone()).or_default().insert(owner.to_owned());
        }
        Setup { issuer, subject, audience, scopes, tags, tag_owners }
    }

    /// Fails on what `access` certainly lacks, and returns warnings about the rest.
    fn check(&self, access: &Access) -> Result<Vec<String>, Problem> {
        let scopes = self.scopes.iter().filter(|scope| !has_scope(&access.scopes, scope));
        let mut lacking: Vec<_> = scopes.map(|scope| format!("the scope {scope}")).collect();
        let mut warnings = Vec::new();
        let held = BTreeSet::from_iter(access.tags.iter().cloned());
        let owns_every_tag = held.is_empty() && has_scope(&access.scopes, "all");
        // A credential can pass on its own tags only all together.
        let to_own =
            BTreeSet::from_iter(self.tag_sets.iter().filter(|&set| *set != held).flatten());
        for (tag, owners) in self.tags.iter().filter(|(tag, _)| to_own.contains(tag)) {
            if owns_every_tag || !owners.is_disjoint(&held) {
                continue;
            }
            if held.contains(tag) {
                lacking.push(format!(
                    "an owner of {tag}, which it can pass on only with all its other tags: give it {OWN_TAG} alone"
                ));
            } else if let Some(owner) = owners.first().filter(|_| !held.contains(OWN_TAG)) {
                lacking.push(format!("{owner}, which owns {tag}"));
            } else if held.is_empty() {
                lacking.push(format!("{OWN_TAG}, as an owner of {tag}"));
            } else {
                warnings.push(format!(
                    "the tailnet policy must list one of [{}] as an owner of {tag}",
                    join(&held),
                ));
            }
        }
        if lacking.is_empty() {
            return Ok(warnings);
        }
        let lacking = lacking.join("; ");
        let message =
            format!("the credential cannot grant what the manifests ask: it lacks {lacking}");
        let hint = format!("add that at {CONSOLE}, and run this again");
        Err(Problem::new(Reason::Denied, message, hint))
    }
}

/// The credential that an administrator creates by hand, once.
#[derive(Serialize)]
struct Setup {
    issuer: Option<String>,
    subject: Option<String>,
    audience: Option<String>,
    scopes: BTreeSet<String>,
    tags: BTreeSet<String>,
    /// For the tailnet policy, and so no field of the credential.
    #[serde(skip)]
    tag_owners: TagOwners,
}

impl Setup {
    fn render(&self) -> Text {
        let Self { issuer, subject, audience, scopes, tags, tag_owners } = self;
        let kind = if issuer.is_some() { "OpenID Connect" } else { "OAuth" };
        let fields = [
            ("Credential", Some(kind.to_owned())),
            ("Issuer", issuer.as_ref().map(|_| "Custom issuer".to_owned())),
            ("Issuer URL", issuer.clone()),
            ("Subject", subject.clone()),
            ("Audience", audience.clone()),
            ("Scopes", Some(join(scopes))),
            ("Tags", if tags.is_empty() { None } else { Some(join(tags)) }),
        ];
        let mut text = Text::from(format!("Once, create this credential at {CONSOLE}"));
        text.facts(2, &fields);
        if !tag_owners.is_empty() {
            text.push("Before that, the tailnet policy needs these in its `tagOwners`:");
            let entry = |(tag, owners)| spans![format!("{}: {},", json!(tag), json!(owners))];
            text.table(2, tag_owners.iter().map(entry));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EDIT: bool = true;
    const REPORT: bool = false;

    fn needs(edits_policy: bool) -> Needs {
        let uses = json!([
            {"scopes": ["auth_keys", "devices:core"], "tags": ["tag:k8s-operator"],
             "tagOwners": {"tag:k8s-operator": ["tag:keywell"], "tag:k8s": ["tag:k8s-operator"]}},
            {"scopes": ["auth_keys"], "tags": ["tag:ci"]},
        ]);
        Needs::of(&serde_json::from_value::<Vec<_>>(uses).unwrap(), edits_policy)
    }

    fn access(scopes: &str, tags: &str) -> Access {
        let words = |text: &str| text.split_whitespace().map(Into::into).collect();
        Access { scopes: words(scopes), tags: words(tags), ..Access::default() }
    }

    #[test]
    fn the_setup_without_a_secret() {
        let own = OwnIdentity {
            issuer: "https://a1b2.tokens.sts.global.api.aws".into(),
            subject: "arn:aws:iam::111122223333:role/keywell-register".into(),
        };
        insta::assert_snapshot!(needs(REPORT).setup(Some(own), None).render());
    }

    #[test]
    fn the_setup_of_an_oauth_client_that_edits_the_policy() {
        insta::assert_snapshot!(needs(EDIT).setup(None, None).render());
    }

    #[test]
    fn all_that_a_credential_lacks_is_listed() {
        let problem = needs(REPORT)
            .check(&access("federated_keys policy_file auth_keys", "tag:ci"))
            .unwrap_err();
        let lacking = "it lacks the scope devices:core; tag:keywell, which owns tag:k8s-operator";
        assert!(problem.message.ends_with(lacking), "{problem}");
    }

    #[test]
    fn a_held_tag_is_enough_only_if_it_is_the_whole_set() {
        let problem = needs(EDIT).check(&access("all", "tag:ci tag:keywell")).unwrap_err();
        assert!(problem.message.contains("an owner of tag:ci"), "{problem}");
    }

    #[test]
    fn a_tag_whose_owners_the_manifest_does_not_give_is_a_warning() {
        assert_eq!(needs(EDIT).check(&access("all", "")), Ok(Vec::new()));
        let warnings = needs(EDIT).check(&access("all", "tag:keywell")).unwrap();
        assert_eq!(
            warnings,
            ["the tailnet policy must list one of [tag:keywell] as an owner of tag:ci"]
        );
    }
}
