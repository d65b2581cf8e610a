//! GBNF, against what llama.cpp's `grammars/README.md` says it means.

use super::*;

/// The grammar, and the same with a recursion that no test's text takes. They are converted in different ways.
fn both_conversions(grammar: &str) -> [Form; 2] {
    let recursive = format!("root ::= start | \"\\x01\" root\n{}", grammar.replace("root", "start"));
    [gbnf(grammar), gbnf(&recursive)]
}

#[test]
fn every_part_of_the_notation_means_what_it_does_to_llama_cpp() {
    let speaker = Speaker::new();
    let cases: &[(&str, &[&str], &[&str])] = &[
        (r#"root ::= "a\"\\\n\t\x41\u00e9\U0001F980\x7f/#""#, &["a\"\\\n\tAé🦀\x7f/#"], &["a"]),
        (r"root ::= [-+*/\]\[^a-c&&~-]+", &["-+*/][^b&~"], &["d", ",", ""]),
        (r"root ::= [ぁ-ゟ] [^\r\n\x85\u2028\uD800-\uDFFF] .", &["の🦀\n"], &["aaa", "の\u{85}a", "の\na", "のa"]),
        (r#"root ::= "ab"{2} "c"{1,} "d"{0,2} "e"{ 0 }"#, &["ababc", "ababcccdd"], &["abbc", "ababcddd", "ababce"]),
        (r#"root ::= "a"{2}+ "b"+?"#, &["aa", "aaaabb"], &["aaa"]),
        (r#"root ::= ( | "a" | "" ) "b" |"#, &["b", "ab", ""], &["a"]),
        (
            "# Says hi.\r\nroot ::=\r\n  Hi-2 ( # who\r\n \" \"\r\n a_b\r\n )? # done\r\n\r\nHi-2 ::= \"hi\" |\r\n \"ho\"\r\na_b ::= \"x\"\r\n | \"y\"",
            &["hi", "ho x", "hi y"],
            &["hi ", "x"],
        ),
        ("root ::= \"old\"\nroot ::= \"new\"", &["new"], &["old"]),
        (r#"root ::= """#, &[""], &["a"]),
    ];
    for (grammar, allowed, refused) in cases {
        for form in both_conversions(grammar) {
            speaker.assert_allows(&speaker.constraint(&form), allowed, refused);
        }
    }
}

/// A greedy lexer, given these grammars' literals and repetitions as terminals, would refuse some of their texts.
#[test]
fn grammars_accept_exactly_the_texts_of_the_same_regular_expression() {
    let speaker = Speaker::with_tokens(&["ab", "bb", "aab"], false);
    let mut texts = vec![String::new()];
    for index in 0..63 {
        texts.extend(["a", "b"].map(|letter| format!("{}{letter}", texts[index])));
    }
    for (grammar, pattern) in [
        (r#"root ::= [ab]* "a""#, "[ab]*a"),
        (r#"root ::= ("a" | "aba") "bb""#, "(a|aba)bb"),
        ("root ::= word word \"b\"\nword ::= \"a\"+", "a+a+b"),
        (r#"root ::= "ab"? "a" [ab]{0,2} "ba""#, "(ab)?a[ab]{0,2}ba"),
        (r#"root ::= "a" root "b" | """#, "|ab|aabb|aaabbb"),
        (r#"root ::= root "ab" | "a""#, "a(ab)*"),
    ] {
        let regex = fancy_regex::Regex::new(&format!("^({pattern})$")).unwrap();
        for form in both_conversions(grammar) {
            let constraint = speaker.constraint(&form);
            for text in &texts {
                assert_eq!(speaker.may_write(&constraint, text), regex.is_match(text).unwrap(), "{grammar}: {text}");
            }
        }
    }
}

#[test]
fn a_grammar_for_json_gives_json() {
    let grammar = r#"
root  ::= "[" gap (value ("," gap value)*)? "]"
value ::= (root | "{" gap (text ":" gap value)? "}" | text | "-"? [1-9] [0-9]{0,3} | "null") gap
text  ::= "\"" ([^"\\\x00-\x1F] | "\\" ["\\nt])* "\""
gap   ::= ([ \n] gap)?
"#;
    let speaker = Speaker::new();
    let constraint = speaker.constraint(&gbnf(grammar));
    speaker.assert_allows(&constraint, &["[ {\"a\\n\":  [12 ,null]}\n]"], &["[1,]", "[[]"]);
    for seed in 0..20 {
        let text = speaker.text(&speaker.babble(&constraint, seed));
        assert!(serde_json::from_str::<Vec<Value>>(&text).is_ok(), "{text}");
    }
}

#[test]
fn tokens_are_named_by_spelling_or_id() {
    for are_special in [false, true] {
        let speaker = Speaker::with_tokens(&["<think>", "</think>"], are_special);
        for grammar in ["root ::= <think> !</think>* </think> [a-z]", "root ::= <[257]> !<[258]>* <[0,258-258]> [a-z]"]
        {
            let allowed = ["<think>So, é.</think>a", "<think></think>a"];
            let refused = ["a", "<think>So", "<think></think>A", "<think></think></think>a"];
            speaker.assert_allows(&speaker.constraint(&gbnf(grammar)), &allowed, &refused);
        }
        assert_refused(Constraint::new(&speaker.vocabulary, &gbnf("root ::= <other>")), "no token <other>");
        assert_refused(Constraint::new(&speaker.vocabulary, &gbnf("root ::= <[259]>")), "no token 259");
    }
}

/// Rules that each have `body` with the next one for `@`, and then one that is `"a"`.
fn chain(length: usize, body: &str) -> String {
    let rules: String =
        (0..length).map(|at| format!("r{at} ::= {}\n", body.replace('@', &format!("r{}", at + 1)))).collect();
    format!("root ::= r0\n{rules}r{length} ::= \"a\"")
}

#[test]
fn a_bad_grammar_is_refused_with_its_cause() {
    for (grammar, cause) in [
        ("start ::= \"a\"", "`root` is not defined"),
        ("root ::= other", "`other` is not defined"),
        ("root = \"a\"", "line 1, column 6: expected `::=`"),
        ("\nroot ::= (\"a\"", "line 2, column 14: expected `)`"),
        ("root ::= \"a", "not closed"),
        ("root ::= [a-", "not closed"),
        ("root ::= []", "no character"),
        ("root ::= * \"a\"", "expected an item"),
        (r#"root ::= "\d""#, r"no escape `\d`"),
        (r#"root ::= "\xé""#, "2 hexadecimal digits"),
        (r#"root ::= "\uD800""#, "no character"),
        (r#"root ::= "a"{3,2}"#, "less than"),
        (r#"root ::= "a" root"#, "never ends"),
        (r#"root ::= "a"{0,99999999999999999999}"#, "too large"),
        (r#"root ::= "a"{100001}"#, "100000 at most"),
        (r#"root ::= (("a"{1000}){1000}){1000}"#, "shortest text"),
        (&chain(90, "@ @"), "shortest text"),
        (&chain(10_000, "@"), "10000 rules"),
        (&format!("root ::= {}", "[ab] ".repeat(10_001)), "10000 items"),
        (&format!("root ::= {}", "[ab]? ".repeat(501)), "500 optional"),
        (&format!("root ::= {}", "(".repeat(100_000)), "256 deep"),
        (&format!("root ::= \"{}\"", "a".repeat(1 << 18)), "262144 bytes"),
    ] {
        assert_refused(Form::gbnf(grammar), cause);
    }
}

#[test]
fn long_chains_and_wide_repeats_within_the_limits_work() {
    let speaker = Speaker::new();
    for grammar in [&chain(9000, "@"), &chain(60, "@? @?"), r#"root ::= (("a"{0,100000}){1,100000}){1,100000}"#] {
        speaker.assert_allows(&speaker.constraint(&gbnf(grammar)), &["a"], &["b"]);
    }
}
