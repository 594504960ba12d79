//! From a file's bytes to a manifest, or to everything that is wrong with it.

use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::finding::{Finding, Flaw, MAX_FINDINGS, Severity};
use super::{Document, Manifest, rules, shape, yaml};
use crate::keys::holds_private_material;
use crate::text::{self, NUL_CAUSE, NUL_HINT, line_at};
use crate::{Problem, Reason, Result};

pub const MAX_BYTES: usize = 256 * 1024;
/// How many errors fit in a status's message, and how many warnings a status carries.
const MAX_FOLDED: usize = 10;

const SMALLEST: &str = "a manifest needs at least `version: 1` and `name: <issuer>`";

/// Reads manifests, by its own rules and by those of the parties.
pub struct Reader {
    schema: Value,
    check_parties: fn(&mut Manifest) -> Vec<Flaw>,
}

/// The schemas of one party's blocks.
pub struct Blocks {
    pub party: &'static str,
    /// What an identity gets there.
    pub description: &'static str,
    /// The block in an identity, or one entry of it.
    pub grant: Schema,
    /// The block at the top, if the party has one.
    pub shared: Option<Schema>,
}

#[derive(Debug, Clone)]
pub struct Reading {
    /// The file as it was understood, line for line. Empty if it is too large or holds a secret.
    pub text: String,
    /// How many lines of its stream come before `text`.
    pub offset: usize,
    /// `None` exactly when one of the findings is an error.
    pub manifest: Option<Manifest>,
    /// Errors and then warnings, each in the file's order.
    pub findings: Vec<Finding>,
}

impl Reader {
    /// `check_parties` may also fill in the defaults of the parties' settings.
    pub fn new(
        blocks: impl FnOnce(&mut SchemaGenerator) -> Vec<Blocks>,
        check_parties: fn(&mut Manifest) -> Vec<Flaw>,
    ) -> Self {
        let mut generator = SchemaGenerator::default();
        let blocks = blocks(&mut generator);
        let mut schema = generator.into_root_schema_for::<Manifest>().to_value();
        schema["patternProperties"][format!("^{}", shape::EXTENSION)] = true.into();
        for Blocks { party, description, grant, shared } in blocks {
            let list = json!({"type": "array", "items": grant, "minItems": 1});
            schema["$defs"]["Identity"]["properties"][party] = json!({
                "description": format!("{description} A list has one for each connection."),
                "anyOf": [grant, list, {"type": "null"}],
            });
            if let Some(shared) = shared {
                schema["properties"][party] = shared.into();
            }
        }
        Self { schema, check_parties }
    }

    /// The manifest's JSON Schema.
    pub fn schema(&self) -> &Value {
        &self.schema
    }

    /// Reads and checks a manifest, and goes on past a mistake wherever it can.
    pub fn read(&self, bytes: &[u8]) -> Reading {
        let text = match decode(bytes) {
            Ok(text) => text,
            Err(fatal) => {
                return Reading {
                    text: String::new(),
                    offset: 0,
                    manifest: None,
                    findings: vec![fatal],
                };
            }
        };
        let mut findings = Vec::new();
        let manifest = self.check(&text, &mut findings).unwrap_or_else(|fatal| {
            findings.push(fatal);
            None
        });
        findings.sort_by_key(|finding| (finding.severity, finding.span.start));
        findings.truncate(MAX_FINDINGS);
        for Finding { span, line, .. } in &mut findings {
            let start = text.floor_char_boundary(span.start);
            *span = start..text.ceil_char_boundary(span.end.max(start));
            *line = line_at(&text, start);
        }
        let is_valid = findings.iter().all(|finding| finding.severity == Severity::Warning);
        Reading { text, offset: 0, manifest: if is_valid { manifest } else { None }, findings }
    }

    /// Like [`Self::read`], with lines counted from the start of the stream.
    pub fn read_document(&self, &Document { offset, ref bytes }: &Document) -> Reading {
        let mut reading = Reading { offset, ..self.read(bytes) };
        reading.findings.iter_mut().for_each(|finding| finding.line += offset);
        reading
    }

    /// Like [`Self::read`], for a status.
    pub fn parse(&self, bytes: &[u8]) -> Result<(Manifest, Vec<String>)> {
        self.read(bytes).fold()
    }

    /// `Err` is the mistake at which checking had to stop.
    fn check(&self, text: &str, findings: &mut Vec<Finding>) -> Result<Option<Manifest>, Finding> {
        let root = yaml::parse(text, findings)?;
        let root = root.ok_or_else(|| Finding::error(0..0, "the manifest is empty", SMALLEST))?;
        let yaml::Content::Map(fields) = &root.content else {
            return Err(Finding::error(root.span, "the file is not a map of fields", SMALLEST));
        };
        if let Some(field) = fields.iter().find(|field| &*field.name == "apiVersion") {
            let message = "this is a Kubernetes object, not a keywell manifest";
            return Err(Finding::error(field.name_span.clone(), message, SMALLEST));
        }

        let shape::Shaped { json, gaps } = shape::conform(&root, &self.schema, findings);
        if findings.len() >= MAX_FINDINGS {
            return Ok(None);
        }
        let mut manifest = match serde_json::from_value(json.unwrap_or_default()) {
            Ok(manifest) => manifest,
            Err(_) if !findings.is_empty() => return Ok(None),
            Err(error) => {
                let hint = "compare the manifest with `keywell schema`";
                return Err(Finding::error(root.span, error.to_string(), hint));
            }
        };
        let mut flaws = rules::check(&manifest);
        flaws.extend((self.check_parties)(&mut manifest));
        flaws.retain(|flaw| !gaps.iter().any(|gap| rules::may_stem_from(flaw, gap)));
        flaws.sort_by_key(|flaw| flaw.severity);
        for Flaw { severity, reason, path, message, hint } in flaws.into_iter().take(MAX_FINDINGS) {
            let finding = Finding::error(root.locate(&path), message, hint);
            findings.push(Finding { severity, reason, ..finding.at(&path) });
        }
        Ok(Some(manifest))
    }
}

impl Reading {
    /// The manifest with its warnings, or one problem.
    pub fn fold(self) -> Result<(Manifest, Vec<String>)> {
        let Self { manifest, findings, .. } = self;
        if let Some(manifest) = manifest {
            let warnings = findings.iter().map(|warning| format!("{warning}; {}", warning.hint));
            return Ok((manifest, warnings.take(MAX_FOLDED).collect()));
        }
        let errors = findings.iter().filter(|finding| finding.severity == Severity::Error);
        let mut problems =
            errors.map(|error| Problem::new(error.reason, error.to_string(), &error.hint));
        let mut folded: Vec<_> = problems.by_ref().take(MAX_FOLDED).collect();
        if problems.next().is_some() {
            let hint = "run `keywell validate` to see them all";
            folded.push(Problem::new(Reason::InvalidManifest, "and more", hint));
        }
        Err(Problem::merge(folded).expect("a reading without a manifest has an error"))
    }
}

fn decode(bytes: &[u8]) -> Result<String, Finding> {
    if bytes.len() > MAX_BYTES {
        let message = format!("the manifest is larger than {} KiB", MAX_BYTES / 1024);
        let hint = "share repeated blocks through YAML anchors, or use managed policies";
        return Err(Finding::error(0..0, message, hint).because(Reason::LimitExceeded));
    }
    if holds_private_material(bytes) {
        let hint = "remove it: keywell needs only public keys, and takes them from another file";
        let finding = Finding::error(0..0, "the file holds a private key", hint);
        return Err(finding.because(Reason::PrivateKey));
    }
    let text = text::decode_pasted(bytes);
    // The parser would take a NUL for the end of the file, and miss the identities after it.
    if let Some(nul) = text.find('\0') {
        let message = format!("the file has a NUL in line {}: {NUL_CAUSE}", line_at(&text, nul));
        return Err(Finding::error(0..0, message, NUL_HINT));
    }
    if let Some(offset) = text.find(|c: char| c.is_control() && !matches!(c, '\n' | '\t')) {
        let message = format!("line {} has a control character", line_at(&text, offset));
        return Err(Finding::error(0..0, message, "save the manifest as plain text"));
    }
    Ok(unindent(&text))
}

/// Removes the margin that a paste from a document or a script gives every line.
fn unindent(text: &str) -> String {
    let has_content = |line: &&str| !line.trim().is_empty() && !line.trim().starts_with('#');
    let first = text.lines().find(has_content).unwrap_or_default();
    let margin = &first[..first.len() - first.trim_start().len()];
    if !text.lines().filter(has_content).all(|line| line.starts_with(margin)) {
        return text.to_owned();
    }
    text.split_inclusive('\n').map(|line| line.strip_prefix(margin).unwrap_or(line)).collect()
}
