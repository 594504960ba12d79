//! Keeps a value a value in the file that it is pasted into.

/// A YAML scalar that every parser reads as exactly this string.
pub fn yaml(text: &str) -> String {
    // YAML 1.1, which Kubernetes and Helm read, takes these for other types.
    const RESERVED: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=*".contains(c))
        && !text.ends_with(':')
        && !RESERVED.contains(&text.to_lowercase().as_str());
    if is_plain {
        return text.to_owned();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.to_string(),
        '\0'..='\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// An HCL string, in which nothing is a template.
pub(super) fn hcl(text: &str) -> String {
    serde_json::json!(text).to_string().replace("${", "$${").replace("%{", "%%{")
}

/// A value in a GitHub workflow, in which nothing is an expression.
pub(super) fn workflow(text: &str) -> String {
    yaml(&text.replace("${{", "${{ '${{' }}"))
}

/// A container's argument or variable, in which Kubernetes expands nothing.
pub(super) fn container(text: &str) -> String {
    yaml(&text.replace('$', "$$"))
}

/// One word of a systemd command line.
pub fn systemd(text: &str) -> String {
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=@".contains(c))
    {
        return text.to_owned();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '%' | '$' => format!("{c}{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yaml_is_quoted_wherever_it_could_be_misread() {
        assert_eq!(yaml("https://id.example/home"), "https://id.example/home");
        for ambiguous in ["", "No", "1e3", "2024-01-01", "*", "a:", "a: b", "a #b", "~", "[a]"] {
            assert_eq!(yaml(ambiguous), format!("\"{ambiguous}\""));
        }
        assert_eq!(yaml("a\"\\\n\u{2028}🔑"), r#""a\"\\\u000a\u2028\U0001f511""#);
    }

    #[test]
    fn systemd_expands_nothing() {
        assert_eq!(systemd("admin@home"), "admin@home");
        assert_eq!(systemd("a b%h$HOME\"\n;"), r#""a b%%h$$HOME\"\x0a;""#);
    }
}
