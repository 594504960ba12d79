use keywell::base::Result;
use keywell_shared::party::reader;

use super::common::Context;

const EXAMPLES: &str = "\
Examples:
  keywell schema > keywell.schema.json

Editors find it by this line at the top of a manifest:
  # yaml-language-server: $schema=keywell.schema.json";

/// Print the manifest's JSON Schema
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {}

pub(crate) fn run(context: &Context) -> Result<()> {
    context.ui.json(reader().schema())
}
