use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use keywell::base::{Error, Progress, Result, ServiceAccount, unknown_parties};
use keywell::snippet::{self, Distribution, Phase, Workload};
use keywell_model::state::{ConditionType, Lifecycle};
use keywell_model::{Name, Reason};

use super::common::Context;
use crate::ui::caution;

/// Print settings to paste: API server flags, Helm values, a pod, a systemd unit
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell snippet home kubeadm
  keywell snippet home talos --current-issuer https://10.0.0.5:6443 --phase accept
  keywell snippet home tailscale-operator > values.yaml
  keywell snippet home aws-pod --identity backup
  keywell snippet home systemd --context home")]
pub(crate) struct Args {
    /// The issuer's name
    issuer: Name,
    /// What to print
    #[arg(value_parser = kinds())]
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
    service_account: Option<ServiceAccount>,
    /// The connection whose parameters External Secrets copies
    #[arg(long, value_name = "NAME", help_heading = "For a workload")]
    connection: Option<Name>,
    /// A ClusterSecretStore to read them through [default: the identity's own role]
    #[arg(long, value_name = "NAME", help_heading = "For a workload")]
    store: Option<String>,
    /// The kubeconfig context to follow
    #[arg(long, value_name = "NAME", help_heading = "For systemd")]
    #[arg(required_if_eq("kind", "systemd"))]
    context: Option<String>,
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
    /// A pod with a projected token and the variables for AWS
    #[value(aliases = ["pod", "aws"])]
    AwsPod,
    /// An ExternalSecret that copies an identity's parameters
    ExternalSecrets,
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
    let workload = Workload { status, region, identity, account };
    let text = match args.kind {
        Kind::ApiServer(distribution) => {
            let text = snippet::api_server(status, distribution, args.phase, &args.current_issuer)?;
            let mut conditions = status.conditions.iter();
            if !conditions.any(|it| it.kind == ConditionType::Published && it.status) {
                ui.warn(&format!("{name} is not published yet, so no party can verify its tokens"));
            }
            text
        }
        Kind::Other(Other::TailscaleOperator) => {
            workload.tailscale_operator(issuer.manifest(status).await?.as_ref())?
        }
        Kind::Other(Other::AwsPod) => workload.aws_pod()?,
        Kind::Other(Other::ExternalSecrets) => {
            workload.external_secrets(args.connection.as_ref(), args.store.as_deref())?
        }
        Kind::Other(Other::Systemd) => {
            let flags = [
                ("context", args.context.as_deref()),
                ("stack", Some(context.globals.stack.as_str())),
                ("region", Some(region)),
                ("profile", context.globals.profile.as_deref()),
            ];
            snippet::systemd(status, &flags)?
        }
    };
    if let Kind::Other(Other::TailscaleOperator | Other::AwsPod) = args.kind {
        for (_, problem) in unknown_parties(status) {
            ui.problem(caution("warning"), &problem);
        }
    }
    ui.show_file("snippet", &text)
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
