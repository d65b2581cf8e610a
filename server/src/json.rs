//! Putting JSON together.

use serde_json::Value;

/// The fields of both objects.
pub(crate) fn merged(mut first: Value, second: Value) -> Value {
    if let (Some(first), Value::Object(second)) = (first.as_object_mut(), second) {
        first.extend(second);
    }
    first
}
