//! Keys in PEM (RFC 7468), also after a paste has indented, joined or escaped their lines.
//!
//! PEM libraries pass over a block that they cannot frame. Here that must be an error: a key that
//! is missing from an upload gets retired.

use super::{Entry, PublicKey, asn1, damaged, invalid};
use crate::Result;
use crate::text::{base64, line_at};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
const DASHES: &str = "-----";

pub(super) const FROM_OPENSSH: &str = "convert it with `ssh-keygen -e -m PKCS8 -f FILE`";

pub(super) fn has_marker(text: &str) -> bool {
    text.contains(BEGIN) || text.contains(END)
}

/// Reads every block, each with its place in the file. Text between blocks is ignored.
pub(super) fn read(text: &str) -> Result<Vec<(String, Entry)>> {
    if text.matches("BEGIN ").count().max(text.matches(END).count()) > text.matches(BEGIN).count() {
        return Err(damaged("a PEM block's BEGIN line is missing or damaged"));
    }
    let blocks = text.match_indices(BEGIN).map(|(start, _)| {
        let place = format!("the block at line {}", line_at(text, start));
        let entry = block(&text[start + BEGIN.len()..]).map_err(|problem| problem.about(&place))?;
        Ok((place, entry))
    });
    blocks.collect()
}

/// Undoes the line breaks of a JSON string or a shell variable.
pub(super) fn unescape(text: &str) -> String {
    text.replace("\\r", "").replace("\\n", "\n").replace("\\/", "/")
}

/// Reads the block whose label begins `text`.
fn block(text: &str) -> Result<Entry> {
    let framed = text.split_once(DASHES).and_then(|(label, rest)| {
        let (body, rest) = rest.split_once(DASHES)?;
        rest.strip_prefix("END ")?.starts_with(label).then_some((label, body))
    });
    let (label, body) = framed.ok_or_else(|| damaged("its END line is missing or damaged"))?;
    if label == "ENCRYPTED PRIVATE KEY" || body.contains("Proc-Type:") {
        return Err(invalid(
            "it is an encrypted private key",
            "take its public half with `openssl pkey -in FILE -pubout`",
        ));
    }
    match label {
        "OPENSSH PRIVATE KEY" => Err(invalid("it is an OpenSSH key", FROM_OPENSSH)),
        "EC PARAMETERS" => Ok(Entry::Skipped("holds only the name of a curve")),
        "CERTIFICATE REQUEST" => Err(invalid(
            "it is a certificate request",
            "take its key with `openssl req -in FILE -noout -pubkey`",
        )),
        _ if label.ends_with(" KEY") || label == "CERTIFICATE" => {
            let der = base64(&unescape(body)).ok_or_else(|| damaged("it is not valid base64"))?;
            PublicKey::new(asn1::any(&der)?).map(Entry::Key)
        }
        _ => Err(invalid("it is neither a key nor a certificate", "remove it from the file")),
    }
}
