mod grafana;
mod key_source;
mod secretless;
mod tailscale;
mod vault;

use std::path::{Path, PathBuf};

use aws_sdk_ssm::types::{ParameterTier, ParameterType};
use keywell_model::keys::{Algorithm, holds_private_material};
use keywell_model::stack::layout;
use keywell_model::{Name, Problem, Reason, text};
use keywell_shared::io::connection::holds_secret;
use keywell_shared::io::http::check_private_channel;
use keywell_shared::io::sdk::SdkResult;
use keywell_shared::party::Connection;
use serde::Serialize;
use serde_json::json;

use super::validate;
use crate::context::Context;
use crate::error::{Error, Exit, Result};
use crate::files;
use crate::stack::Stage;
use crate::ui::{Text, Ui, good, spans};

const EXAMPLES: &str = "\
Examples:
  keywell connect tailscale -f home.yaml
  keywell connect vault --url https://vault.example.com:8200";

/// Check how keywell reaches a party, and store that in SSM
///
/// A secret is read from a prompt or from stdin, never from a flag. Tailscale and Vault need none:
/// by default, keywell proves itself to them with its own AWS identity.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Tailscale(tailscale::Args),
    Vault(vault::Args),
    Grafana(grafana::Args),
    KeySource(key_source::Args),
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    match &args.command {
        Command::Tailscale(args) => tailscale::run(context, args).await,
        Command::Vault(args) => vault::run(context, args).await,
        Command::Grafana(args) => grafana::run(context, args).await,
        Command::KeySource(args) => key_source::run(context, args).await,
    }
}

/// The flags of every party.
#[derive(Debug, clap::Args)]
struct PartyArgs {
    /// A manifest that will use the connection; may be repeated
    #[arg(long = "file", short, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The connection's name [default: the one in the manifests, or the party's]
    #[arg(long)]
    name: Option<Name>,
    /// A PEM file with the party's CA, if that is a private one
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A signing algorithm that the party accepts, if it does not accept all; may be repeated
    #[arg(long = "algorithm", value_name = "ALG", value_parser = parse_algorithm)]
    algorithms: Vec<Algorithm>,
}

/// A connection that lacks only its credential, and what the manifests ask of it.
struct Draft<S, C> {
    name: Name,
    connection: Connection<C>,
    uses: Vec<S>,
}

impl PartyArgs {
    fn draft<S: serde::de::DeserializeOwned, C>(
        &self,
        ui: &Ui,
        party: &str,
        url: &str,
        settings: fn(String, Option<String>) -> C,
    ) -> Result<Draft<S, C>> {
        let default: Name = party.parse()?;
        let mut grants = Vec::new();
        for path in &self.files {
            let manifest = validate::load(ui, path)?.0;
            for (_, grant) in manifest.grants().filter(|(_, grant)| grant.party == default) {
                grants.push((grant.connection().clone(), grant.parse::<S>()?.settings));
            }
        }
        let name =
            self.name.as_ref().or(grants.first().map(|(name, _)| name)).unwrap_or(&default).clone();
        if let Some((other, _)) =
            grants.iter().find(|(each, _)| self.name.is_none() && *each != name)
        {
            let message = format!("the manifests use more than one {party} connection");
            return Err(Error::usage(message, format!("pass --name {name}, or --name {other}")));
        }
        if name.as_str() == "aws" {
            return Err(Error::usage(
                "the name `aws` is taken by AWS itself",
                "pass another --name",
            ));
        }
        let uses: Vec<_> =
            grants.into_iter().filter(|(each, _)| *each == name).map(|(_, s)| s).collect();
        if uses.is_empty() && !self.files.is_empty() {
            ui.warn(format!("no identity in the manifests uses the {party} connection `{name}`"));
        }
        let connection = Connection {
            party: party.to_owned(),
            settings: settings(url.to_owned(), read_ca(self.ca.as_deref())?),
            algorithms: Some(self.algorithms.clone()).filter(|listed| !listed.is_empty()),
        };
        Ok(Draft { name, connection, uses })
    }
}

impl<S, C: Serialize> Draft<S, C> {
    async fn store(&self, context: &Context) -> Result<Exit> {
        let parameter = layout::connection_parameter(&context.stack().await?.name, &self.name);
        store(context, &parameter, &self.connection).await
    }
}

/// Stores a connection that has passed its check, and says so.
async fn store(context: &Context, parameter: &str, connection: &impl Serialize) -> Result<Exit> {
    if !put(context, parameter, connection, false).await? {
        context.ui.confirm(&format!("{parameter} exists. Replace it?")).map_err(|error| Error {
            problem: error.problem.about(format_args!("{parameter} exists")),
            ..error
        })?;
        put(context, parameter, connection, true).await?;
    }
    let text = Text::from_iter([spans![
        "The connection ",
        good("works"),
        ", and is stored as ",
        parameter
    ]]);
    context.ui.show(&json!({"parameter": parameter}), &text)?;
    Ok(Exit::Fine)
}

/// Whether the parameter was written.
async fn put(
    context: &Context,
    parameter: &str,
    value: &impl Serialize,
    overwrite: bool,
) -> Result<bool> {
    let value = json!(value).to_string();
    let key = if holds_secret(&value) {
        let request = json!({"secretsKey": true});
        Some(context.stack().await?.invoke(Stage::Register, &request).await?)
    } else {
        None
    };
    let put = aws_sdk_ssm::Client::new(context.aws().await?).put_parameter().name(parameter);
    // A CA can take a connection past the free tier's 4 KB.
    let put = put.r#type(ParameterType::SecureString).tier(ParameterTier::IntelligentTiering);
    let reply = put.value(value).set_key_id(key).overwrite(overwrite).send().await;
    Ok(reply.unless(&["ParameterAlreadyExists"], format_args!("store {parameter}"))?.is_some())
}

fn read_ca(path: Option<&Path>) -> Result<Option<String>> {
    let Some(path) = path else {
        return Ok(None);
    };
    let bytes = files::read(path)?;
    if holds_private_material(&bytes) {
        let message = format!("{} holds a private key", files::name(path));
        return Err(Error::failed(Reason::PrivateKey, message, "give the CA's certificate alone"));
    }
    Ok(Some(text::decode(&bytes)))
}

fn parse_url(text: &str) -> Result<String, String> {
    check_private_channel(text).map_err(|Problem { hint, .. }| hint)?;
    Ok(text.trim().trim_end_matches('/').to_owned())
}

fn parse_algorithm(text: &str) -> Result<Algorithm, &'static str> {
    serde_json::from_value(text.to_uppercase().into())
        .map_err(|_| "use RS256, ES256, ES384 or ES512")
}

const STDIN: &str = "-";
