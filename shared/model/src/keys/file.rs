//! A file of keys, in whatever form it lay on a node or left a terminal.

use serde_json::{Deserializer, Value};

use super::{Entry, PublicKey, asn1, damaged, holds_private_material, invalid, jwk, pem};
use crate::text::{self, NUL_CAUSE, NUL_HINT, line_at};
use crate::{Problem, Reason, Result};

pub(super) const MAX_FILE_BYTES: usize = 64 * 1024;
const SMALLEST_KEY_BYTES: usize = 44;

const WHAT_TO_GIVE: &str =
    "give a JWKS, a JWK or a PEM file, such as the output of `kubectl get --raw /openid/v1/jwks`";

/// The public signing keys in a file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeyFile {
    /// At least one, in the file's order, and no two with the same key ID.
    pub keys: Vec<PublicKey>,
    /// The file holds secrets, and must not be uploaded as it is.
    pub had_private: bool,
    /// What was left out, and why.
    pub notes: Vec<String>,
}

impl KeyFile {
    /// Reads a JWKS, a JWK, PEM or DER. A private key gives its public half.
    ///
    /// One damaged key fails the whole file, because to leave it out would retire it. No message
    /// quotes the file.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(Problem::new(
                Reason::LimitExceeded,
                format!("the file is larger than {} KiB", MAX_FILE_BYTES / 1024),
                WHAT_TO_GIVE,
            ));
        }
        let (mut keys, mut notes) = (Vec::<PublicKey>::new(), Vec::new());
        for (place, entry) in entries(bytes)? {
            match entry {
                Entry::Skipped(why) => notes.push(format!("{place} {why}, and is left out")),
                // An API server lists a key once for each file that holds it.
                Entry::Key(key) if keys.contains(&key) => {}
                Entry::Key(key) if keys.iter().any(|other| other.kid() == key.kid()) => {
                    return Err(invalid(
                        format!("{place} has the `kid` of an earlier, different key"),
                        "give each key its own `kid`: a verifier would see only one of them",
                    ));
                }
                Entry::Key(key) => keys.push(key),
            }
        }
        if keys.is_empty() {
            let why = notes.first().map_or("its key set is empty", String::as_str);
            return Err(invalid(format!("the file has no signing key: {why}"), WHAT_TO_GIVE));
        }
        Ok(Self { keys, had_private: holds_private_material(bytes), notes })
    }
}

/// Each item of the file, after words that say where it is.
fn entries(bytes: &[u8]) -> Result<Vec<(String, Entry)>> {
    // No text begins so: `0` and then a byte that is either a control code or not UTF-8.
    if let [0x30, 0x80..=0x82, ..] | [0x30, _, 0x02 | 0x30, 0x01..=0x08 | 0x10 | 0x13, ..] = bytes {
        return der_entry(bytes);
    }
    let text = text::decode_pasted(bytes);
    // Terraform and `jq` without `-r` print a file as one JSON string.
    let text = serde_json::from_str(&text).unwrap_or(text);
    if let Some(problem) = mangled(bytes, &text) {
        Err(problem)
    } else if text.contains("\"kty\"") || text.trim_start().starts_with('{') {
        json_entries(&text)
    } else if pem::has_marker(&text) {
        pem::read(&text)
    } else if let Some(problem) = other_format(text.trim()) {
        Err(problem)
    } else {
        // From a Kubernetes Secret or `aws kms get-public-key`. Each round shrinks the file.
        match text::base64(&text) {
            Some(inner) if inner.len() >= SMALLEST_KEY_BYTES => entries(&inner),
            _ => Err(invalid("the file is not JSON, PEM or DER", WHAT_TO_GIVE)),
        }
    }
}

fn der_entry(der: &[u8]) -> Result<Vec<(String, Entry)>> {
    let numbers = asn1::any(der).map_err(|problem| match der {
        [_, 0x82, _, _, 2, 1, 3, ..] => invalid(
            "the file is a PKCS #12 bundle",
            "take its certificate with `openssl pkcs12 -in FILE -nokeys -clcerts`",
        ),
        [_, 0x82, _, _, 0x30, ..] | [_, 0x81, _, 0x30, ..] if holds_private_material(der) => {
            invalid(
                "the file is an encrypted private key",
                "take its public half with `openssl pkey -inform der -in FILE -pubout`",
            )
        }
        _ => problem.about("the file is DER"),
    })?;
    Ok(vec![("the key".to_owned(), Entry::Key(PublicKey::new(numbers)?))])
}

fn json_entries(text: &str) -> Result<Vec<(String, Entry)>> {
    // A terminal breaks long lines anywhere, and JSON needs no line break.
    let documents = json_documents(text)
        .or_else(|problem| json_documents(&text.replace('\n', "")).map_err(|_| problem))?;
    let mut members = Vec::new();
    for document in &documents {
        match document.get("keys").unwrap_or(document) {
            Value::Array(list) => members.extend(list),
            key if key.get("kty").is_some() => members.push(key),
            _ => return Err(other_json(document)),
        }
    }
    let entries = members.into_iter().zip(1..).map(|(member, number)| {
        let place = format!("key {number}");
        let entry = jwk::read(member).map_err(|problem| problem.about(&place))?;
        Ok((place, entry))
    });
    entries.collect()
}

/// The JSON documents in `text`, which may lie between a shell's prompts or a code fence.
fn json_documents(text: &str) -> Result<Vec<Value>> {
    let (mut documents, mut rest) = (Vec::new(), text);
    loop {
        let (prompt, json) = rest.split_at(json_start(rest));
        // Neither is a prompt's, and to pass over them could lose a key.
        if prompt.contains('}') {
            return Err(damaged("the JSON has lost its beginning, or has a stray `}`"));
        }
        if pem::has_marker(prompt) {
            return Err(invalid("the file mixes JSON and PEM", "make each its own key source"));
        }
        let mut stream = Deserializer::from_str(json).into_iter();
        match stream.next() {
            None => return Ok(documents),
            Some(Ok(document)) => documents.push(document),
            Some(Err(error)) if error.is_eof() => return Err(damaged("the JSON is cut short")),
            Some(Err(error)) => {
                let line = line_at(text, text.len() - json.len()) + error.line() - 1;
                let hint =
                    "JSON has only double quotes, no comments and no comma before `]` or `}`";
                return Err(invalid(format!("the JSON is invalid at line {line}"), hint));
            }
        }
        rest = &json[stream.byte_offset()..];
    }
}

/// Where the first object, or list of objects, begins. A prompt may have a `[` of its own.
fn json_start(text: &str) -> usize {
    let Some(brace) = text.find('{') else { return text.len() };
    text[..brace].trim_end().strip_suffix('[').map_or(brace, str::len)
}

fn other_json(document: &Value) -> Problem {
    let (what, hint) = if document.get("jwks_uri").is_some() {
        ("a discovery document", "give the key set that its `jwks_uri` names")
    } else if document["kind"] == "Status" {
        ("an error from the API server", "fetch /openid/v1/jwks as a user who may read it")
    } else if document.get("PublicKey").is_some() {
        ("a reply from KMS", "take the key out with `jq -r .PublicKey FILE`")
    } else {
        ("JSON with neither `keys` nor `kty`", WHAT_TO_GIVE)
    };
    invalid(format!("the file is {what}"), hint)
}

/// What a program did to the text, which cannot safely be undone.
fn mangled(bytes: &[u8], text: &str) -> Option<Problem> {
    let (what, hint) = if bytes.starts_with(b"\x1f\x8b") {
        ("is compressed with gzip", "unpack it with `gunzip < FILE`")
    } else if text.contains('\0') {
        return Some(invalid(format!("the file has NUL bytes: {NUL_CAUSE}"), NUL_HINT));
    } else if text.starts_with("{\\rtf") {
        ("is rich text (RTF)", "save it as plain text, or run `textutil -convert txt FILE`")
    } else if text.contains("\x1b[") {
        ("holds a terminal's colour codes", "save it without colour, as `jq -M` does")
    } else if ["“kty”", "—BEGIN", "–BEGIN"].iter().any(|sign| text.contains(sign)) {
        ("has a word processor's quotes or dashes", "copy the original file again, as plain text")
    } else {
        return None;
    };
    Some(invalid(format!("the file {what}"), hint))
}

fn other_format(text: &str) -> Option<Problem> {
    let begins = |signs: &[&str]| signs.iter().any(|sign| text.starts_with(sign));
    let (what, hint) = if text.is_empty() {
        ("empty", "check that the command that wrote it succeeded")
    } else if begins(&["ssh-", "ecdsa-sha2-", "---- BEGIN SSH2"]) {
        ("an OpenSSH key", pem::FROM_OPENSSH)
    } else if begins(&["PuTTY-"]) {
        ("a PuTTY key", "run `puttygen FILE -L`, then `ssh-keygen -e -m PKCS8 -f` on its output")
    } else if begins(&["eyJ"]) && text.contains('.') {
        ("a token, not a key", WHAT_TO_GIVE)
    } else if begins(&["<"]) {
        ("HTML or XML, perhaps an error page", WHAT_TO_GIVE)
    } else if text.contains("kind: Secret") {
        ("a Kubernetes Secret", "give one of its values: `kubectl get secret -o jsonpath=...`")
    } else if text.contains("kind: Config") {
        ("a kubeconfig", "fetch that cluster's keys with `--context`")
    } else if text.contains("kty:") {
        ("a JWK written as YAML", "convert it with `yq -o json FILE`")
    } else {
        return None;
    };
    Some(invalid(format!("the file is {what}"), hint))
}
