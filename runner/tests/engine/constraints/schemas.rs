//! JSON schemas, as Pydantic and Zod write them and as nobody should.

use super::*;

#[track_caller]
fn assert_allows(schema: Value, allowed: &[&str], refused: &[&str]) {
    let speaker = Speaker::new();
    speaker.assert_allows(&speaker.constraint(&Form::json_schema(&schema).unwrap()), allowed, refused);
}

#[test]
fn space_is_natural_within_the_json_and_absent_around_it() {
    let value = json!({"a": [1, {"b": "é\n"}], "c": null});
    let allowed = [&value.to_string(), &format!("{value:#}"), r#"{"a": 1, "b": "\u00e9"}"#];
    let endless = format!("{{\n{}}}", " ".repeat(41));
    assert_allows(json!({}), &allowed, &[" {}", "{} ", "{}\n", "{  }", "{\n\n}", &endless, "[]", "1"]);
}

#[test]
fn an_object_has_only_the_properties_that_it_lists_unless_it_asks_for_more() {
    let listed = json!({"a": {"type": "integer"}});
    let more = r#"{"a":1,"b":2}"#;
    assert_allows(json!({"type": "object", "properties": listed}), &["{}", r#"{"a":1}"#], &[more]);
    assert_allows(json!({"properties": listed, "additionalProperties": true}), &[more], &[]);
    assert_allows(json!({"properties": listed, "required": ["b"]}), &[more], &[]);
    assert_allows(json!({"allOf": [{"properties": listed}, {"properties": {"b": {"const": 2}}}]}), &[more], &[]);
}

#[test]
fn pydantic_s_unions_references_and_annotations_work() {
    let pet = |kind: &str| {
        let friend = json!({"anyOf": [{"$ref": "#/$defs/Cat"}, {"type": "null"}], "default": null});
        json!({"type": "object", "title": kind, "properties": {"kind": {"const": kind, "default": kind}, "friend": friend}})
    };
    let schema = json!({
        "$defs": {"Cat": pet("cat"), "Dog": pet("dog"), "Unused": {"uniqueItems": true}},
        "type": "object",
        "properties": {
            "pet": {"discriminator": {"propertyName": "kind"}, "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}]},
            "born": {"type": "string", "format": "date"},
            "home": {"type": "string", "format": "path", "x-unit": "none", "deprecated": true},
            "not": {"oneOf": [{"const": 1}, {"const": 2}]},
        },
        "x-guidance": {"whitespace_pattern": " +"},
    });
    let allowed = [r#"{"pet":{"kind":"dog","friend":{"kind":"cat"}},"born":"2024-02-29","home":"/","not":2}"#];
    assert_allows(schema, &allowed, &[r#"{"pet":{}}"#, r#"{"born":"soon"}"#, r#"{"not":3}"#, "{  }"]);
}

#[test]
fn zod_s_records_tuples_and_patterns_work() {
    let email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "a b": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9_007_199_254_740_991_u64},
            "same": {"anyOf": [{"not": {}}, {"$ref": "#/properties/a%20b"}]},
            "map": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
            "pair": {"type": "array", "items": [{"type": "boolean"}, {"type": "null"}], "additionalItems": false},
            "email": {"type": "string", "format": "email", "pattern": email},
            "size": {"type": "number", "minimum": -f64::MAX, "maximum": f64::MAX},
            "text": {"type": "string", "minLength": 1.0, "maxLength": u64::MAX},
        },
    });
    let allowed =
        [r#"{"a b":7,"same":8,"map":{"x":null},"pair":[true,null],"email":"a.b@c.de","size":-1.5,"text":"a"}"#];
    let refused =
        [r#"{"same":0}"#, r#"{"map":{"x":1}}"#, r#"{"pair":[null]}"#, r#"{"email":"a..b@c.de"}"#, r#"{"text":""}"#];
    assert_allows(schema, &allowed, &refused);
}

#[test]
fn a_map_keeps_to_the_names_that_it_allows() {
    for names in [json!({"$ref": "#/$defs/Size"}), json!({"type": "string", "pattern": "^[SL]$"})] {
        let sizes = json!({"Size": {"title": "Size", "type": "string", "enum": ["S", "L"]}});
        let schema = json!({"propertyNames": names, "additionalProperties": {"type": "integer"}, "$defs": sizes});
        assert_allows(schema, &[r#"{"S":1,"L":2}"#], &[r#"{"M":1}"#, r#"{"S":null}"#]);
    }
    assert_refused(Form::json_schema(&json!({"propertyNames": {"maxLength": 2}})), "`propertyNames`");
}

/// Definitions that each are `link` with a reference to the next for `@`, and then one that is an integer.
fn chain(length: usize, link: &Value) -> Value {
    let mut definitions = json!({length.to_string(): {"type": "integer"}});
    for at in 0..length {
        let definition = link.to_string().replace('@', &format!("#/$defs/{}", at + 1));
        definitions[at.to_string()] = serde_json::from_str(&definition).unwrap();
    }
    json!({"$ref": "#/$defs/0", "$defs": definitions})
}

#[test]
fn long_chains_of_references_within_the_limits_work() {
    let pair = json!({"type": "array", "prefixItems": [{"$ref": "@"}, {"$ref": "@"}], "items": false});
    assert_allows(chain(990, &pair), &["[[],[[]]]"], &["[1]"]);
}

#[test]
fn a_bad_schema_is_refused_with_its_cause() {
    let nested = (0..60).fold(json!({}), |inner, _| json!({"items": inner}));
    let wide: serde_json::Map<_, _> = (0..501).map(|at| (at.to_string(), json!({}))).collect();
    let copied = json!({"type": "object", "$ref": "@"});
    let itself = json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]});
    for (schema, cause) in [
        (json!("text"), "must be an object"),
        (json!({"type": "text"}), "`type` at # must be one of"),
        (json!({"properties": {"a": {"required": true}}}), "`required` at #/properties/a must be a list"),
        (json!({"properties": []}), "#/properties must be an object"),
        (json!({"items": {"uniqueItems": true}}), "`uniqueItems` at #/items cannot be enforced"),
        (json!({"not": {"type": "null"}}), "`not` at # cannot be enforced"),
        (json!({"pattern": "(?=a)b"}), "`pattern` at # cannot be enforced"),
        (json!({"pattern": "("}), "`pattern`"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "`oneOf` cannot be enforced"),
        (json!({"$ref": "other.json"}), "no path within this schema"),
        (json!({"$ref": "#/$defs/absent"}), "no path within this schema"),
        (json!({"$ref": "#"}), "leads back to itself"),
        (itself, "leads back to itself"),
        (json!(false), "Unsatisfiable"),
        (json!({"enum": []}), "Unsatisfiable"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum (2) is greater than maximum (1)"),
        (json!({"type": "array", "minItems": 1_000_000_000}), "1000000 at most"),
        (nested, "48 levels"),
        (json!({"properties": wide}), "500 entries"),
        (json!({"enum": (0..10_000).collect::<Vec<_>>()}), "10000 parts"),
        (json!({"pattern": r"\p{L}".repeat(600)}), "10000 parts"),
        (json!({"multipleOf": 4_000_000_007_u32}), "8 digits"),
        (json!({"description": "a".repeat(1 << 20)}), "1048576 bytes"),
        (chain(1001, &json!({"$ref": "@"})), "1000 places"),
        (chain(40, &json!({"properties": {"a": copied, "b": copied}})), "written out"),
        (chain(40, &json!({"allOf": [{"$ref": "@"}, {"$ref": "@"}]})), "written out"),
        (chain(40, &json!({"anyOf": [{"$ref": "@"}, {"$ref": "@"}], "type": "integer"})), "written out"),
    ] {
        assert_refused(Form::json_schema(&schema), cause);
    }
}

#[test]
fn a_one_of_with_too_many_branches_to_compare_is_refused_for_that() {
    let branch = |tag| json!({"type": "object", "properties": {"tag": {"const": tag}}, "required": ["tag"]});
    let one_of = |count: u32| json!({"oneOf": Vec::from_iter((0..count).map(branch))});
    Form::json_schema(&one_of(50)).unwrap();
    assert_refused(Form::json_schema(&one_of(500)), "too many branches to compare");
}
