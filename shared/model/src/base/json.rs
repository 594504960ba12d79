//! JSON as policies and tokens write it.

use serde_json::Value;

/// One value stands for a list of one.
pub fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}
