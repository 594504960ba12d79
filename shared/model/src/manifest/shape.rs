//! Turns the YAML tree into JSON of the shape that the schema asks for.
//!
//! The schema decides what a scalar is, so `name: 007` stays text. Unlike serde, the walk goes on
//! after a mistake: it leaves the value out, and the rest can still be checked.

use std::ops::Range;

use serde_json::{Map, Value};

use super::finding::{Finding, MAX_FINDINGS, quoted};
use super::yaml::{self, Content, Field, Node};
use crate::json::one_or_many;
use crate::text::line_at;
use crate::{Name, Period, Problem};

/// Begins the name of a field at the top that keywell does not read, and that may so hold anchors.
pub(super) const EXTENSION: &str = "x-";

pub(super) struct Shaped {
    /// What was right, or `None` if that is too little to be a manifest.
    pub json: Option<Value>,
    /// The paths at which `json` lacks something that the file meant to say.
    pub gaps: Vec<Vec<String>>,
}

pub(super) fn conform(root: &Node, schema: &Value, findings: &mut Vec<Finding>) -> Shaped {
    let mut walk =
        Walk { definitions: &schema["$defs"], path: Vec::new(), gaps: Vec::new(), findings };
    let json = walk.value(root, &root.span, schema);
    Shaped { json, gaps: walk.gaps }
}

struct Walk<'a> {
    definitions: &'a Value,
    path: Vec<String>,
    gaps: Vec<Vec<String>>,
    findings: &'a mut Vec<Finding>,
}

impl<'a> Walk<'a> {
    /// `label` is the text that introduces the node: its field's name, if it has one.
    fn value(&mut self, node: &Node, label: &Range<usize>, schema: &'a Value) -> Option<Value> {
        let expected = Expected::of(schema, self.definitions, &node.content);
        let schema = expected.schema;
        match (&node.content, expected.kind) {
            (_, Kind::Any) => Some(untyped(node)),
            (Content::Null, _) if expected.optional => None,
            // A bare `aws:` could as well mean a role with no policies as no role.
            (Content::Blank, Kind::Object) if expected.optional => {
                self.refuse(label, "it is empty", "write `{}` for the defaults, or remove the line")
            }
            (Content::Blank | Content::Null, Kind::Object) => self.map(&[], label, schema),
            (Content::Blank | Content::Null, Kind::Array) => Some(Value::Array(Vec::new())),
            (Content::Blank | Content::Null, _) => {
                self.refuse(label, "it has no value", "give it one, or remove the line")
            }
            (Content::Map(fields), Kind::Object) => self.map(fields, label, schema),
            (Content::List(items), Kind::Array) if items.is_empty() && schema["minItems"] == 1 => {
                self.refuse(label, "the list is empty", "give it an entry, or remove the line")
            }
            (Content::List(items), _) if expected.may_be("array") => {
                self.list(items, &schema["items"])
            }
            (Content::Scalar { .. }, Kind::Array) => {
                let hint = "write it as `[one, two]`, or with dashes";
                self.refuse(&node.span, "expected a list", hint)
            }
            (Content::Scalar { text, .. }, Kind::Object) if expected.may_be("string") => {
                self.document(text, label)
            }
            (Content::Scalar { .. }, Kind::Object) => {
                self.refuse(&node.span, "expected a map", "write `name: value`, with the space")
            }
            (Content::Scalar { text, .. }, _) => match expected.scalar(text) {
                Ok(value) => Some(value),
                Err((message, hint)) => self.refuse(&node.span, &message, &hint),
            },
            (Content::List(_), Kind::Object) => {
                let hint = "write `name:` lines, without dashes";
                self.refuse(label, "expected a map, not a list", hint)
            }
            (Content::Map(_), Kind::Array) => {
                self.refuse(label, "expected a list, not a map", "begin each item with a dash")
            }

            (Content::List(_), _) => {
                let hint = "keep one, with no dash; if the `[` is part of it, put it in quotes";
                self.refuse(label, "expected a single value, not a list", hint)
            }
            (Content::Map(_), _) => self.refuse(
                label,
                "expected a single value",
                "if it is one, put it in quotes: `{`, `[` and `: ` have a meaning in YAML",
            ),
        }
    }

    /// Another system's document, pasted as a block of text. As YAML, JSON is read without losing
    /// a repeated member.
    fn document(&mut self, text: &str, label: &Range<usize>) -> Option<Value> {
        let mut findings = Vec::new();
        let root = yaml::parse(text, &mut findings).unwrap_or_else(|fatal| {
            findings.push(fatal);
            None
        });
        match (root, findings.first()) {
            (_, Some(Finding { span, message, hint, .. })) => {
                let line = line_at(text, span.start);
                self.refuse(label, &format!("in line {line} of its text: {message}"), hint)
            }
            (Some(root @ Node { content: Content::Map(_), .. }), None) => Some(untyped(&root)),
            _ => self.refuse(
                label,
                "it is not a document",
                "put the document itself here, as YAML or JSON",
            ),
        }
    }

    fn list(&mut self, items: &[Node], schema: &'a Value) -> Option<Value> {
        let mut json = Vec::new();
        for (index, item) in items.iter().enumerate() {
            let value = |walk: &mut Self| match item.content {
                // It would otherwise pass for `{}`, and make an object.
                Content::Blank | Content::Null => {
                    walk.refuse(&item.span, "it has no value", "give it one, or remove the dash")
                }
                _ => walk.value(item, &item.span, schema),
            };
            json.extend(self.within(&index.to_string(), value));
        }
        // All or none, since a gap would shift the indexes of later findings.
        if json.len() == items.len() { Some(json.into()) } else { self.gap() }
    }

    fn map(&mut self, fields: &[Field], label: &Range<usize>, schema: &'a Value) -> Option<Value> {
        let mut json = Map::new();
        let mut written: Vec<&str> = fields.iter().map(|field| &*field.name).collect();
        for field in fields {
            if self.findings.len() >= MAX_FINDINGS {
                return self.gap();
            }
            let Some((name, inner)) = self.identify(field, fields, schema) else { continue };
            written.push(name);
            let value = self.within(name, |walk| walk.value(&field.value, &field.name_span, inner));
            json.extend(value.map(|value| (name.to_owned(), value)));
        }
        let mut is_whole = true;
        for name in strings(&schema["required"]).filter(|&name| !json.contains_key(name)) {
            is_whole = false;
            if !written.contains(&name) {
                let about = schema["properties"][name]["description"].as_str().unwrap_or_default();
                self.refuse(label, &format!("`{name}` is missing"), &format!("add it. {about}"));
            }
        }
        // Stand-ins for the root's two required fields let the checks of the rest run.
        if self.path.is_empty() {
            json.entry("version").or_insert(1.into());
            json.entry("name").or_insert("unnamed".into());
        } else if !is_whole {
            return self.gap();
        }
        Some(Value::Object(json))
    }

    /// A field's name and schema. A misspelt one is reported, and then read as what was meant.
    fn identify<'f>(
        &mut self,
        field: &'f Field,
        siblings: &[Field],
        schema: &'a Value,
    ) -> Option<(&'f str, &'a Value)>
    where
        'a: 'f,
    {
        let name = &*field.name;
        if self.path.is_empty() && name.starts_with(EXTENSION) {
            return None;
        }
        if let Some(inner) = schema["properties"].get(name) {
            return Some((name, inner));
        }
        // Below the top, the only keys that have a pattern are names.
        if !self.path.is_empty()
            && let Some(inner) =
                schema["patternProperties"].as_object().and_then(|all| all.values().next())
        {
            let Err(problem) = name.parse::<Name>() else { return Some((name, inner)) };
            self.report(&field.name_span, &problem.message, &problem.hint);
            self.within(name, |walk| walk.value(&field.value, &field.name_span, inner));
            self.within(name, Self::gap);
            return None;
        }
        if schema["additionalProperties"] != false && schema["unevaluatedProperties"] != false {
            return Some((name, &schema["additionalProperties"]));
        }
        let known = schema["properties"].as_object().into_iter().flat_map(Map::keys);
        let known: Vec<&str> = known.map(String::as_str).collect();
        let meant = nearest(name, &known);
        let message = format!("unknown field {}", quoted(name));
        self.report(&field.name_span, &message, &suggest(meant, &known));
        if let Some(meant) = meant
            && siblings.iter().all(|sibling| *sibling.name != *meant)
        {
            return Some((meant, &schema["properties"][meant]));
        }
        self.within(name, Self::gap);
        None
    }

    fn within<T>(&mut self, step: &str, visit: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(step.to_owned());
        let result = visit(self);
        self.path.pop();
        result
    }

    fn refuse(&mut self, span: &Range<usize>, message: &str, hint: &str) -> Option<Value> {
        self.report(span, message, hint);
        self.gap()
    }

    fn report(&mut self, span: &Range<usize>, message: &str, hint: &str) {
        self.findings.push(Finding::error(span.clone(), message, hint).at(&self.path));
    }

    fn gap(&mut self) -> Option<Value> {
        self.gaps.push(self.path.clone());
        None
    }
}

/// A schema with its references and its "or null" unwrapped.
struct Expected<'a> {
    schema: &'a Value,
    /// The name of the Rust type, for a schema that was referred to.
    definition: &'a str,
    kind: Kind,
    optional: bool,
}

/// JSON Schema's `type`.
#[derive(Clone, Copy, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
enum Kind {
    Any,
    Object,
    Array,
    String,
    Integer,
    Boolean,
}

impl<'a> Expected<'a> {
    /// Where a list is one of two forms, `written` decides which is expected.
    fn of(schema: &'a Value, definitions: &'a Value, written: &Content) -> Self {
        if let Some(definition) = schema["$ref"].as_str().and_then(|to| to.strip_prefix("#/$defs/"))
        {
            return Self { definition, ..Self::of(&definitions[definition], definitions, written) };
        }
        if let [usual, others @ .., null] = one_or_many(&schema["anyOf"])
            && null["type"] == "null"
        {
            let list = others.first().filter(|_| matches!(written, Content::List(_)));
            return Self {
                optional: true,
                ..Self::of(list.unwrap_or(usual), definitions, written)
            };
        }
        let untyped = if choices(schema).is_empty() { Kind::Any } else { Kind::String };
        let kind = strings(&schema["type"]).find_map(|name| name.parse().ok()).unwrap_or(untyped);
        let optional = strings(&schema["type"]).any(|name| name == "null");
        Self { schema, definition: "", kind, optional }
    }

    fn may_be(&self, kind: &str) -> bool {
        strings(&self.schema["type"]).any(|name| name == kind)
    }

    /// The value that `text` spells, or a message and a hint.
    fn scalar(&self, text: &str) -> Result<Value, (String, String)> {
        let refusal = |what: &str, hint: String| (format!("{} is not {what}", quoted(text)), hint);
        let explained = |problem: Problem| (problem.message, problem.hint);
        let choices = choices(self.schema);
        match (self.kind, self.definition) {
            (Kind::Boolean, _) => match &*text.to_ascii_lowercase() {
                "true" | "yes" | "on" => Ok(true.into()),
                "false" | "no" | "off" => Ok(false.into()),
                _ => Err(refusal("a boolean", "write true or false".to_owned())),
            },
            (Kind::Integer, _) => match text.parse::<u32>() {
                Ok(number) => Ok(number.into()),
                Err(_) => Err(refusal("a whole number", "write digits only".to_owned())),
            },
            (_, "Name") => text.parse::<Name>().map(|_| text.into()).map_err(explained),
            (_, "Period") => text.parse::<Period>().map(|_| text.into()).map_err(explained),
            _ if choices.is_empty() || choices.contains(&text) => Ok(text.into()),
            _ => Err(refusal("one of the choices", suggest(nearest(text, &choices), &choices))),
        }
    }
}

/// For a part that is another system's document, such as an IAM policy.
fn untyped(node: &Node) -> Value {
    match &node.content {
        Content::Blank | Content::Null => Value::Null,
        Content::Scalar { text, quoted: false } => match (&**text, text.parse::<i64>()) {
            ("true" | "True" | "TRUE", _) => true.into(),
            ("false" | "False" | "FALSE", _) => false.into(),
            // Only a number that reads back the same: an account ID may begin with a zero.
            (text, Ok(number)) if number.to_string() == text => number.into(),
            (text, _) => text.into(),
        },
        Content::Scalar { text, quoted: true } => (**text).into(),
        Content::List(items) => items.iter().map(untyped).collect(),
        Content::Map(fields) => {
            fields.iter().map(|field| (&*field.name, untyped(&field.value))).collect()
        }
    }
}

/// An enum's values. Those that have a description are listed under `oneOf`.
fn choices(schema: &Value) -> Vec<&str> {
    let described = one_or_many(&schema["oneOf"]).iter().flat_map(choices);
    strings(&schema["enum"]).chain(schema["const"].as_str()).chain(described).collect()
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    one_or_many(list).iter().filter_map(Value::as_str)
}

fn nearest<'a>(written: &str, known: &[&'a str]) -> Option<&'a str> {
    let letters = |name: &str| -> String {
        name.chars().take(64).filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
    };
    let written = letters(written);
    let distances =
        known.iter().map(|&name| (strsim::osa_distance(&written, &letters(name)), name));
    let (distance, name) = distances.min()?;
    if distance <= name.len().div_ceil(3) { Some(name) } else { None }
}

fn suggest(meant: Option<&str>, known: &[&str]) -> String {
    match meant {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}
