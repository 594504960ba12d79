use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use keywell::base::{ControlPlane, Error, Result, ServiceAccount, unknown_parties};
use keywell::cluster::Cluster;
use keywell::snippet::{self, Distribution, IssuerChange, Phase, PolicyVersion, Snippet, Workload};
use keywell_model::iam::is_account_id;
use keywell_model::state::Lifecycle;
use keywell_model::{Name, Reason};

use super::common::{Context, is_plain_word};
use crate::ui::caution;

/// Print settings to paste: API server flags, Helm values, pods, CI jobs, a trust statement
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell snippet home kubeadm-patch --context home
  keywell snippet home kubeadm-patch --context home --phase sign
  keywell snippet home talos --current-issuer https://10.0.0.5:6443
  keywell snippet home pod-identity --context home | kubectl --context home apply -f -
  keywell snippet home service-account --identity backup | kubectl --context home apply -f -
  keywell snippet home tailscale-operator > values.yaml
  keywell snippet home aws-pod --identity backup
  keywell snippet home aws-trust --service-account velero/velero
  keywell snippet stable sidecar --service-account apps/web --image registry.example/keywell
  keywell snippet ci github-actions --identity deploy
  keywell snippet home systemd --context home")]
pub(crate) struct Args {
    /// The issuer's name
    issuer: Name,
    /// What to print
    #[arg(value_parser = kinds())]
    kind: Kind,
    /// The cluster's kubeconfig context: what is printed is fitted to that cluster
    #[arg(long, value_name = "NAME", required_if_eq("kind", "systemd"))]
    context: Option<String>,
    /// The phase of the change of issuer [default: accept]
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
    service_account: Option<ServiceAccount>,
    /// The connection, if the identity has several that would do; may be repeated
    #[arg(long, value_name = "NAME", help_heading = "For a workload")]
    connection: Vec<Name>,
    /// A ClusterSecretStore to read them through [default: the identity's own role]
    #[arg(long, value_name = "NAME", help_heading = "For a workload")]
    store: Option<String>,
    /// The role's AWS account, if it is not the stack's
    #[arg(long, value_name = "ID", value_parser = parse_account, help_heading = "For aws-trust")]
    account: Option<String>,
    /// The image that you built from keywell's Containerfile
    #[arg(long, required_if_eq("kind", "sidecar"), help_heading = "For sidecar")]
    image: Option<String>,
    /// The minted token's audience [default: that of the identity's IAM role]
    #[arg(long, help_heading = "For sidecar")]
    audience: Option<String>,
    /// The policy's API version [default: the one that --context serves, or v1beta1]
    #[arg(long, value_name = "VERSION", help_heading = "For pod-identity")]
    api_version: Option<PolicyVersion>,
    /// Look only at service accounts with this label, which is faster in a namespace with hundreds
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label, help_heading = "For pod-identity")]
    selector: Option<(String, String)>,
}

#[derive(Debug, Clone, Copy)]
enum Kind {
    ApiServer(Distribution),
    Other(Other),
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Other {
    /// Helm values for the Tailscale operator
    TailscaleOperator,
    /// An admission policy that gives the pods of annotated service accounts their identity at each cloud
    PodIdentity,
    /// A service account with those annotations
    ServiceAccount,
    /// A pod with a projected token and the variables for AWS
    #[value(aliases = ["pod", "aws"])]
    AwsPod,
    /// An ExternalSecret that copies an identity's parameters
    ExternalSecrets,
    /// The trust statement for an IAM role that keywell does not manage
    AwsTrust,
    /// A pod that logs in to Vault
    Vault,
    /// A pod in which `token --refresh` keeps a minted token fresh
    Sidecar,
    /// A GitHub Actions workflow that signs in to the identity's parties
    GithubActions,
    /// An HCP Terraform workspace's variables for dynamic credentials
    HcpTerraform,
    /// A unit that runs `keys push --watch`
    Systemd,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<()> {
    let (ui, name) = (&context.ui, &args.issuer);
    let issuer = context.issuer(name).await?;
    let status = &issuer.status().await?;
    if status.lifecycle == Lifecycle::Destroying {
        let message = format!("{name} is being destroyed");
        return Err(Error::failed(Reason::Destroying, message, "apply it again once it is gone"));
    }
    let region = context.aws().await?.region().map_or("", AsRef::as_ref);
    let (identity, account) = (args.identity.as_ref(), args.service_account.as_ref());
    let manifest = match args.kind {
        Kind::Other(
            Other::TailscaleOperator
            | Other::ExternalSecrets
            | Other::AwsTrust
            | Other::GithubActions,
        ) => issuer.manifest(status).await?,
        _ => None,
    };
    let (manifest, connections) = (manifest.as_ref(), &args.connection);
    let workload = Workload { status, manifest, region, identity, account, connections };
    let locate = async |connection: &Name| Ok(issuer.stack.check(connection).await??);
    let Snippet { text, warnings } = match args.kind {
        Kind::ApiServer(distribution) => {
            let cluster = match &args.context {
                Some(name) => Some(control_plane(name).await?),
                None => None,
            };
            let (phase, current) = (args.phase, &args.current_issuer);
            let change = IssuerChange { distribution, phase, current, cluster: cluster.as_ref() };
            snippet::api_server(status, &change)?
        }
        Kind::Other(Other::PodIdentity) => {
            let version = policy_version(args).await?;
            snippet::pod_identity(status, version, region, args.selector.as_ref())?.into()
        }
        Kind::Other(Other::TailscaleOperator) => workload.tailscale_operator()?,
        Kind::Other(Other::ServiceAccount) => workload.service_account()?.into(),
        Kind::Other(Other::AwsPod) => workload.aws_pod()?.into(),
        Kind::Other(Other::ExternalSecrets) => {
            workload.external_secrets(args.store.as_deref())?.into()
        }
        Kind::Other(Other::AwsTrust) => workload.aws_trust(args.account.as_deref())?,
        Kind::Other(Other::Vault) => workload.vault(locate).await?.into(),
        Kind::Other(Other::GithubActions) => workload.github_actions(locate).await?,
        Kind::Other(Other::HcpTerraform) => workload.hcp_terraform(locate).await?.into(),
        Kind::Other(Other::Sidecar) => {
            let image = args.image.as_deref().unwrap_or_default();
            workload.sidecar(issuer.stack.require_mint()?, image, args.audience.as_deref())?.into()
        }
        Kind::Other(Other::Systemd) => {
            let flags = [
                ("context", args.context.as_deref()),
                ("stack", Some(context.globals.stack.as_str())),
                ("region", Some(region)),
                ("profile", context.globals.profile.as_deref()),
            ];
            snippet::systemd(status, &flags)?.into()
        }
    };
    if let Kind::Other(Other::TailscaleOperator | Other::AwsPod) = args.kind {
        for (_, problem) in unknown_parties(status) {
            ui.problem(caution("warning"), &problem);
        }
    }
    for problem in &warnings {
        ui.problem(caution("warning"), problem);
    }
    ui.show_file("snippet", &text)
}

async fn control_plane(context: &str) -> Result<ControlPlane> {
    let found = Cluster::open(context).await?.control_plane().await;
    Ok(found.map_err(|problem| match problem.reason {
        Reason::Denied => {
            let hint =
                format!("{}; or leave --context out, and do without its checks", problem.hint);
            problem.with_hint(hint)
        }
        _ => problem,
    })?)
}

async fn policy_version(args: &Args) -> Result<PolicyVersion> {
    let Some(context) = &args.context else {
        return Ok(args.api_version.unwrap_or(PolicyVersion::V1beta1));
    };
    let cluster = Cluster::open(context).await?;
    let wanted = |version: &&PolicyVersion| args.api_version.is_none_or(|it| it == **version);
    for &version in PolicyVersion::value_variants().iter().filter(wanted) {
        let group = format!("admissionregistration.k8s.io/{version}");
        if cluster.serves(&group, "MutatingAdmissionPolicy").await? {
            return Ok(version);
        }
    }
    Err(Error::failed(
        Reason::NotFound,
        format!(
            "the cluster of `{context}` serves no MutatingAdmissionPolicy{}",
            args.api_version.map(|it| format!(" of {it}")).unwrap_or_default()
        ),
        "on Kubernetes 1.34 and 1.35, give the API server --feature-gates=MutatingAdmissionPolicy=true \
         and --runtime-config=admissionregistration.k8s.io/v1beta1=true; before that, use the snippet `aws-pod`",
    ))
}

fn parse_account(text: &str) -> Result<String, &'static str> {
    let id = text.replace('-', "");
    if is_account_id(&id) { Ok(id) } else { Err("an account's ID has 12 digits") }
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let is_word = |word: &str| word.split('/').all(is_plain_word);
    match text.split_once('=') {
        Some((key, value)) if is_word(key) && is_plain_word(value) => {
            Ok((key.into(), value.into()))
        }
        _ => Err("write one label as KEY=VALUE, in letters, digits, `-`, `_` and `.`"),
    }
}

fn kinds() -> impl TypedValueParser<Value = Kind> {
    const IGNORE_CASE: bool = false;
    let servers = Distribution::value_variants().iter().filter_map(ValueEnum::to_possible_value);
    let others = Other::value_variants().iter().filter_map(ValueEnum::to_possible_value);
    PossibleValuesParser::new(servers.chain(others)).try_map(|name| {
        let server = Distribution::from_str(&name, IGNORE_CASE).map(Kind::ApiServer);
        server.or(Other::from_str(&name, IGNORE_CASE).map(Kind::Other))
    })
}
