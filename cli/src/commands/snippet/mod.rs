//! `snippet` fills an issuer's values into what other tools read.

mod api_server;
pub(super) mod quote;
mod workload;

use clap::ValueEnum;
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::{ConditionType, Lifecycle, Status};
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason, pattern};
use serde_json::json;

use self::api_server::{Distribution, Phase};
use self::workload::{Account, Role, Store};
use super::token::parse_service_account;
use crate::cluster::service_account;
use crate::context::Context;
use crate::error::{Error, Exit, Result, suggest};

const EXAMPLES: &str = "\
Examples:
  keywell snippet home kubeadm
  keywell snippet home talos --current-issuer https://10.0.0.5:6443 --phase accept
  keywell snippet home tailscale-operator > values.yaml
  keywell snippet home aws-pod --identity backup
  keywell snippet home systemd --context home";

/// Print settings to paste: API server flags, Helm values, a pod, a systemd unit
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The issuer's name
    issuer: Name,
    /// What to print
    kind: Kind,
    /// Print one phase of the change of issuer [default: both]
    #[arg(long, help_heading = "For an API server")]
    phase: Option<Phase>,
    /// The issuer that signs today; repeat it for others that are accepted
    #[arg(long, value_name = "URL", help_heading = "For an API server")]
    current_issuer: Vec<String>,
    /// The identity, if several would do
    #[arg(long, value_name = "NAME", help_heading = "For a workload")]
    identity: Option<Name>,
    /// The workload's service account, if the identity has a pattern or none
    #[arg(long, value_name = "NAMESPACE/NAME", help_heading = "For a workload")]
    #[arg(value_parser = parse_service_account)]
    service_account: Option<(String, String)>,
    /// The connection whose parameters External Secrets copies
    #[arg(long, value_name = "NAME", help_heading = "For a workload")]
    connection: Option<Name>,
    /// A ClusterSecretStore to read them through [default: the identity's own role]
    #[arg(long, value_name = "NAME", help_heading = "For a workload")]
    store: Option<String>,
    /// The kubeconfig context to follow
    #[arg(
        long,
        value_name = "NAME",
        help_heading = "For systemd",
        required_if_eq("kind", "systemd")
    )]
    context: Option<String>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Kind {
    /// kubeadm's ClusterConfiguration
    Kubeadm,
    /// The same as a patch, for a kubeadm that sorts repeated flags
    KubeadmPatch,
    /// k3s's config.yaml
    K3s,
    /// RKE2's config.yaml
    Rke2,
    /// k0s's ClusterConfig
    K0s,
    /// A Talos machine configuration patch
    Talos,
    /// Helm values for the Tailscale operator
    TailscaleOperator,
    /// A pod with a projected token and the variables for AWS
    #[value(aliases = ["pod", "aws"])]
    AwsPod,
    /// An ExternalSecret that copies an identity's parameters
    ExternalSecrets,
    /// A unit that runs `keys push --watch`
    Systemd,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let status = context.stack().await?.status(&args.issuer).await?;
    if status.lifecycle == Lifecycle::Destroying {
        let message = format!("{} is being destroyed", status.name);
        return Err(Error::failed(Reason::Destroying, message, "apply it again once it is gone"));
    }
    let region = context.aws().await?.region().map(ToString::to_string).unwrap_or_default();
    let flags = |distribution| api_server(context, args, &status, distribution);
    let snippet = match args.kind {
        Kind::Kubeadm => flags(Distribution::Kubeadm),
        Kind::KubeadmPatch => flags(Distribution::KubeadmPatch),
        Kind::K3s => flags(Distribution::K3s),
        Kind::Rke2 => flags(Distribution::Rke2),
        Kind::K0s => flags(Distribution::K0s),
        Kind::Talos => flags(Distribution::Talos),
        Kind::TailscaleOperator => tailscale_operator(context, args, &status).await,
        Kind::AwsPod => aws_pod(args, &status, &region),
        Kind::ExternalSecrets => external_secrets(args, &status, &region),
        Kind::Systemd => systemd(context, args, &status, &region),
    }?;
    if context.ui.is_json() {
        context.ui.json(&json!({"snippet": snippet}))?;
    } else {
        context.ui.verbatim(&snippet)?;
    }
    Ok(Exit::Fine)
}

fn api_server(
    context: &Context,
    args: &Args,
    status: &Status,
    distribution: Distribution,
) -> Result<String> {
    require_source(
        status,
        &[KeySource::Upload, KeySource::Url],
        "signed by an API server of yours",
    )?;
    let url = status.url.as_deref().ok_or_else(|| not_yet(status, "has no URL"))?;
    let mut current = args.current_issuer.iter().map(String::as_str);
    let old = current.next().or(distribution.default_issuer()).ok_or_else(|| {
        Error::usage(
            "on Talos the issuer today is the control plane's endpoint, and it must stay accepted",
            "pass it as --current-issuer; `kubectl get --raw /.well-known/openid-configuration` shows it",
        )
    })?;
    let more: Vec<_> = current.collect();
    // An API server with the same issuer twice does not start.
    let mut all = [&[url, old], &more[..]].concat();
    all.sort_unstable();
    if let Some(pair) = all.windows(2).find(|pair| pair[0] == pair[1]) {
        let hint = "give --current-issuer each issuer from before keywell's, once";
        return Err(Error::usage(format!("{} would be listed twice", pair[0]), hint));
    }
    if !status.conditions.iter().any(|it| it.kind == ConditionType::Published && it.status) {
        context.ui.warn(format!(
            "{} is not published yet, so no party can verify its tokens",
            status.name
        ));
    }
    Ok(api_server::render(distribution, args.phase, url, old, &more))
}

async fn tailscale_operator(context: &Context, args: &Args, status: &Status) -> Result<String> {
    let conventional =
        "tailscale-operator".parse().ok().filter(|name| status.outputs.contains_key::<Name>(name));
    let (identity, (client_id, audience)) =
        choose(status, args.identity.as_ref().or(conventional.as_ref()), "tailscale", |name| {
            with_audience(status, name, "client-id")
        })?;
    let stored = context.stack().await?.read(&Input::Manifest.key(&status.name)).await?;
    let is_in_force =
        status.inputs.get(&Input::Manifest.to_string()).is_some_and(|input| input.accepted);
    let manifest = stored
        .filter(|_| is_in_force)
        .and_then(|stored| keywell_shared::party::reader().read(&stored.body).manifest);
    let block = manifest.as_ref().and_then(|manifest| {
        manifest
            .identities
            .get(identity)?
            .grants
            .iter()
            .find(|it| it.party.as_str() == "tailscale")?
            .parse::<keywell_shared::party::tailscale::TailscaleSettings>()
            .ok()
    });
    let tags: Vec<_> =
        block.iter().flat_map(|block| &block.settings.tags).map(String::as_str).collect();
    Ok(workload::tailscale_operator(subject(status, identity), client_id, audience, &tags))
}

fn aws_pod(args: &Args, status: &Status, region: &str) -> Result<String> {
    let (identity, role) =
        choose(status, args.identity.as_ref(), "aws", |name| role(status, name, region))?;
    Ok(workload::aws_pod(identity, &account(args, status, identity)?, &role))
}

fn external_secrets(args: &Args, status: &Status, region: &str) -> Result<String> {
    let copyable = |identity: &Name| {
        let is_meant = |name: &Name| {
            args.connection.as_ref().map_or(name.as_str() != "aws", |meant| meant == name)
        };
        let connections = status.parameters.get(identity).into_iter().flatten();
        Some(connections.filter(|(name, _)| is_meant(name)).collect::<Vec<_>>())
            .filter(|meant| !meant.is_empty())
    };
    let what = args.connection.as_ref().map_or("a party other than AWS", Name::as_str);
    let (identity, connections) = choose(status, args.identity.as_ref(), what, copyable)?;
    let [(_, fields)] = connections[..] else {
        let names = join(connections.iter().map(|(name, _)| name));
        return Err(Error::usage(
            format!("{identity} has several connections"),
            format!("pass --connection with one of {names}"),
        ));
    };
    // The Tailscale operator's `Tailnet` resource reads `client_id`.
    let parameters =
        fields.iter().map(|(field, name)| (field.replace('-', "_"), name.clone())).collect();
    let store = match &args.store {
        Some(store) => Store::Shared(store),
        None => Store::Own(role(status, identity, region).ok_or_else(|| {
            let hint = "give it an `aws` block, or name a ClusterSecretStore with --store";
            Error::usage(format!("{identity} has no role to read SSM with"), hint)
        })?),
    };
    Ok(workload::external_secrets(identity, &account(args, status, identity)?, &store, &parameters))
}

fn systemd(context: &Context, args: &Args, status: &Status, region: &str) -> Result<String> {
    require_source(status, &[KeySource::Upload], "verified with uploaded keys")?;
    let globals = context.globals();
    let options = [
        ("context", args.context.as_deref()),
        ("stack", Some(globals.stack.as_str())),
        ("region", Some(region)),
        ("profile", globals.profile.as_deref()),
    ];
    let options: Vec<_> =
        options.iter().filter_map(|&(name, value)| Some(format!("--{name}={}", value?))).collect();
    let mut command =
        vec!["/usr/local/bin/keywell", "keys", "push", status.name.as_str(), "--watch"];
    command.extend(options.iter().map(String::as_str));
    Ok(workload::systemd_unit(&status.name, &command))
}

/// The identity that was asked for, or else the only one that has `values` at `party`.
fn choose<'a, T>(
    status: &'a Status,
    asked: Option<&Name>,
    party: &str,
    values: impl Fn(&Name) -> Option<T>,
) -> Result<(&'a Name, T)> {
    let issuer = &status.name;
    if let Some(asked) = asked.filter(|asked| !status.subjects.contains_key(*asked)) {
        let hint = suggest(asked.as_str(), status.subjects.keys())
            .unwrap_or_else(|| "add it to the manifest".into());
        return Err(Error::usage(format!("{issuer} has no identity `{asked}`"), hint));
    }
    let names = status.subjects.keys().filter(|name| asked.is_none_or(|asked| asked == *name));
    let mut fitting: Vec<_> = names.filter_map(|name| Some((name, values(name)?))).collect();
    let lacks = match asked {
        Some(asked) => format!("has not registered `{asked}` at {party}"),
        None => format!("has no identity at {party}"),
    };
    match fitting.len() {
        1 => Ok(fitting.remove(0)),
        0 if status.ready => Err(Error::failed(
            Reason::NotFound,
            format!("{issuer} {lacks}"),
            "add that to the manifest, and apply it",
        )),
        0 => Err(not_yet(status, &lacks)),
        _ => Err(Error::usage(
            format!("{issuer} has several identities at {party}"),
            format!("pass --identity with one of {}", join(fitting.iter().map(|(name, _)| name))),
        )),
    }
}

fn account<'a>(args: &'a Args, status: &'a Status, identity: &Name) -> Result<Account<'a>> {
    let subject = subject(status, identity);
    if let Some((namespace, name)) = &args.service_account {
        if !subject.is_empty()
            && !pattern::matches(subject, &format!("system:serviceaccount:{namespace}:{name}"))
        {
            let message =
                format!("{identity} trusts {subject}, and {namespace}/{name} does not fit");
            return Err(Error::usage(message, "name an account that does, or change the manifest"));
        }
        return Ok(Account { namespace, name });
    }
    let (namespace, name) =
        service_account(subject).filter(|_| !subject.contains('*')).ok_or_else(|| {
            Error::usage(
                format!("{identity} does not name exactly one service account"),
                "pass --service-account NAMESPACE/NAME",
            )
        })?;
    Ok(Account { namespace, name })
}

fn role<'a>(status: &'a Status, identity: &Name, region: &'a str) -> Option<Role<'a>> {
    with_audience(status, identity, "role-arn").map(|(arn, audience)| Role {
        arn,
        audience,
        region,
    })
}

/// One of an identity's outputs, and the audience that goes with it.
fn with_audience<'a>(
    status: &'a Status,
    identity: &Name,
    field: &str,
) -> Option<(&'a str, &'a str)> {
    let mut connections = status.outputs.get(identity)?.values();
    connections
        .find_map(|fields| Some((fields.get(field)?.as_str(), fields.get("audience")?.as_str())))
}

fn subject<'a>(status: &'a Status, identity: &Name) -> &'a str {
    status.subjects.get(identity).map_or("", String::as_str)
}

fn require_source(status: &Status, sources: &[KeySource], how: &str) -> Result<()> {
    if status.key_source.is_none_or(|source| sources.contains(&source)) {
        return Ok(());
    }
    let message = format!("the tokens of {} are not {how}", status.name);
    Err(Error::usage(message, "this snippet is for an issuer with another `keys.source`"))
}

fn not_yet(status: &Status, what: &str) -> Error {
    let name = &status.name;
    Error::not_ready(Problem::new(
        Reason::Pending,
        format!("{name} {what} yet"),
        format!("`keywell status {name}` says why"),
    ))
}
