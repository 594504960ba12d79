//! Text files, as editors and shells on any system save them.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

/// Why a file's decoded text would hold a NUL, and the fix.
pub const NUL_CAUSE: &str = "it is UTF-16 with no byte order mark, UTF-32, or not text";
pub const NUL_HINT: &str = "save it as plain text in UTF-8";

/// Decodes UTF-8, or UTF-16 with a byte order mark, and ends lines with `\n`.
///
/// Other encodings leave NULs or U+FFFD, which is harmless in a comment. It is for the caller to
/// refuse them where they matter.
pub fn decode(bytes: &[u8]) -> String {
    const DOS_END_OF_FILE: char = '\x1a';
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    // Joined files have byte order marks inside, and a twice converted file has `\r\r\n`.
    text.trim_end_matches(['\0', DOS_END_OF_FILE])
        .replace('\u{feff}', "")
        .replace("\r\r\n", "\n")
        .replace("\r\n", "\n")
        .replace('\r', "\n")
}

/// Like [`decode`], and without the invisible characters that a paste from a web page brings.
pub(crate) fn decode_pasted(bytes: &[u8]) -> String {
    const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];
    const ZERO_WIDTH_SPACES: [char; 2] = ['\u{200b}', '\u{2060}'];
    decode(bytes).replace(NO_BREAK_SPACES, " ").replace(ZERO_WIDTH_SPACES, "")
}

/// The number, from 1, of the line that holds the byte at `offset`.
pub(crate) fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// Makes outside text safe for one line of a log or a terminal.
pub fn one_line(text: &str, max_chars: usize) -> String {
    let mut chars = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut line: String = chars.by_ref().take(max_chars).collect();
    if chars.next().is_some() {
        line.push('…');
    }
    line
}

/// Lists items with commas between them.
pub fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Decodes either alphabet of base64, padded or not, with whitespace anywhere.
pub fn base64(text: &str) -> Option<Vec<u8>> {
    let digits = text.split_whitespace().collect::<String>().replace('-', "+").replace('_', "/");
    BASE64_STANDARD_NO_PAD.decode(digits.trim_end_matches('=')).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utf8_and_marked_utf16_give_the_same_text() {
        for saved in ["\u{feff}a: é🔑\r\nb\rc\n", "\u{feff}a: é🔑\n\u{feff}b\r\r\nc\n\x1a"] {
            for bytes in [
                saved.as_bytes().to_vec(),
                saved.replace('\u{feff}', "").into_bytes(),
                saved.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                saved.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            ] {
                assert_eq!(decode(&bytes), "a: é🔑\nb\nc\n", "{bytes:?}");
            }
        }
    }

    #[test]
    fn a_legacy_encoding_is_marked_and_not_guessed() {
        assert_eq!(decode(b"caf\xe9"), "caf\u{fffd}");
    }
}
