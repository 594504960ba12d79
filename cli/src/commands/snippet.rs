use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use keywell::base::{Error, Progress, Result, ServiceAccount, unknown_parties};
use keywell::snippet::{self, Distribution, Phase, Workload};
use keywell_model::state::{ConditionType, Lifecycle};
use keywell_model::{Name, Reason};
use strum::{EnumIter, EnumMessage, EnumString, IntoEnumIterator, IntoStaticStr};

use super::common::Context;
use crate::ui::caution;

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
    #[arg(value_parser = kinds())]
    kind: Kind,
    /// Print one phase of the change of issuer [default: both]
    #[arg(long, help_heading = "For an API server")]
    #[arg(value_parser = phases())]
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

#[derive(Debug, Clone, Copy, EnumIter, EnumMessage, EnumString, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
enum Other {
    /// Helm values for the Tailscale operator
    TailscaleOperator,
    /// A pod with a projected token and the variables for AWS
    #[strum(to_string = "aws-pod", serialize = "pod", serialize = "aws")]
    AwsPod,
    /// An ExternalSecret that copies an identity's parameters
    ExternalSecrets,
    /// A unit that runs `keys push --watch`
    Systemd,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<()> {
    let name = &args.issuer;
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
            if !status.conditions.iter().any(|it| it.kind == ConditionType::Published && it.status)
            {
                context.ui.warn(&format!(
                    "{name} is not published yet, so no party can verify its tokens"
                ));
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
            context.ui.problem(caution("warning"), &problem);
        }
    }
    context.ui.show_file("snippet", &text)
}

fn kinds() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(values::<Distribution>().chain(values::<Other>()))
        .try_map(|name| name.parse().map(Kind::ApiServer).or(name.parse().map(Kind::Other)))
}

fn phases() -> impl TypedValueParser<Value = Phase> {
    PossibleValuesParser::new(values::<Phase>()).try_map(|name| name.parse::<Phase>())
}

/// An enum's variants for clap: their names and aliases, and their doc comments as help.
fn values<T>() -> impl Iterator<Item = PossibleValue>
where
    T: IntoEnumIterator + EnumMessage + Into<&'static str> + Copy,
{
    T::iter().map(|variant| {
        let value = PossibleValue::new(variant.into()).aliases(variant.get_serializations());
        value.help(variant.get_documentation().unwrap_or_default())
    })
}
