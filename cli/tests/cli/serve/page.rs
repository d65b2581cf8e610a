//! The page's own routes, and the figures of its cache panel. `.ci/page` tests the page itself, in a browser.

use super::*;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count"))
}

fn html_of(server: &Server, text: &str, highlight: bool) -> String {
    let reply = server.post("/page/markdown", &json!({"text": text, "highlight": highlight}));
    reply.json()["html"].as_str().unwrap_or_else(|| panic!("{}", reply.body)).to_owned()
}

#[test]
fn after_a_swap_the_live_policy_and_its_shadows_are_compared_over_the_tokens_since() {
    let bench = Bench::new();
    let server = Server::start(&bench, &format!("{CACHED} --spec-type none --shadow lru,default"));
    server.chat(json!({}));
    let before = server.post("/v1/cache", &json!({"policy": "slru:protected=0.8"})).json();
    assert_eq!(before["recent"]["tokens"], 0);
    assert_eq!(before["recent"]["live"]["hit_rate"], Value::Null);

    // The request's own counters are kept apart from those of the cache, and so are a second witness.
    let own = server.chat(json!({"seed": 5, "max_tokens": 21})).json()["cache"]["decode"].take();
    let after = server.get("/v1/cache");
    let recent = &after["recent"];
    assert_eq!(recent["tokens"], 20);
    assert_eq!(recent["follows_swap"], true);
    assert_eq!(recent["live"]["policy"], "slru:protected=0.8");
    assert_eq!(recent["live"]["hits"], number(&own["hits"]) + number(&own["late"]));
    assert_eq!(recent["live"]["fetches"], own["misses"]);
    for shadow in 0..2 {
        for count in ["hits", "misses"] {
            let since_swap = number(&after["shadows"][shadow][count]) - number(&before["shadows"][shadow][count]);
            assert_eq!(recent["shadows"][shadow][count], since_swap);
        }
    }
    assert_eq!(after["tokens"], 39 + 20, "the totals still run through a swap");

    let history = server.get("/page/cache")["history"].take();
    let spans = history.as_array().unwrap();
    let swap = spans.iter().position(|span| span["follows_swap"] == true).unwrap();
    assert_eq!(spans[..swap].iter().map(|span| number(&span["tokens"])).sum::<u64>(), 39);
    assert!(spans[..swap].iter().all(|span| span["live"]["policy"] == "lru"));
}

#[test]
fn a_swap_to_the_policy_in_force_is_marked_like_any_other() {
    let bench = Bench::new();
    let server = Server::start(&bench, &format!("{CACHED} --spec-type none"));
    server.chat(json!({}));
    server.post("/v1/cache", &json!({"policy": "no-such-policy"})).assert_refused(400, "no-such-policy");
    assert_eq!(server.get("/v1/cache")["recent"]["follows_swap"], false);

    for _ in 0..2 {
        let recent = server.post("/v1/cache", &json!({"policy": "lru"})).json()["recent"].take();
        assert_eq!(recent["follows_swap"], true);
        assert_eq!(recent["tokens"], 0);
        server.chat(json!({}));
        assert_eq!(server.get("/v1/cache")["recent"]["tokens"], 39);
    }
    let history = server.get("/page/cache")["history"].take();
    assert_eq!(history.as_array().unwrap().iter().filter(|span| span["follows_swap"] == true).count(), 2);
}

#[test]
fn a_model_s_fingerprint_depends_on_its_weights_and_not_on_its_name_or_options() {
    let fingerprint_of = |model: &TinyModel, options: &str| {
        let bench = Bench { folder: model.save(), ..Bench::new() };
        let server = Server::start(&bench, &format!("-m . -dev cpu -t 1 {options}"));
        server.get("/page/server")["current"]["fingerprint"].take()
    };
    let model = TinyModel::mixtral();
    let mut retrained = model.clone();
    for tensor in retrained.tensors.values_mut() {
        *tensor = tensor.affine(1.01, 0.0).unwrap();
    }
    let fingerprint = fingerprint_of(&model, "--alias one");
    assert_eq!(fingerprint_of(&model, "--alias two -c 128 --moe-cache-mib 0.3"), fingerprint);
    assert_ne!(fingerprint_of(&retrained, "--alias one"), fingerprint);
    assert_ne!(fingerprint_of(&TinyModel::qwen3_moe(1, true), "--alias one"), fingerprint);
}

#[test]
fn a_shadow_that_has_counted_nothing_is_given_no_hit_rate() {
    let bench = Bench::new();
    let server = Server::start(&bench, "-m . -dev cpu -t 1 --shadow lru");
    server.chat(json!({}));
    assert_eq!(server.get("/v1/cache")["shadows"][0]["policy_hit_rate"], Value::Null);
    let summary = server.stop();
    assert!(summary.contains("tok/s") && !summary.contains("% hits"), "{summary}");
}

/// Any wgpu device, a software one too. Only CI insists on having one.
fn gpu_id(bench: &Bench) -> Option<&'static str> {
    let devices = bench.json("devices -o json");
    if devices.as_array().unwrap().iter().any(|device| device["id"] == "wgpu0") {
        return Some("wgpu0");
    }
    assert!(std::env::var_os("CI").is_none(), "there is no wgpu device");
    eprintln!("skipped: there is no wgpu device");
    None
}

#[test]
fn a_policy_does_not_lose_to_its_own_shadow_on_a_slow_link() {
    let bench = Bench::new();
    let Some(gpu) = gpu_id(&bench) else { return };
    let options = format!("{CACHED} -dev {gpu} -cmoe --on-miss cpu --link-limit 0.0001 --shadow lru");
    let server = Server::start(&bench, &options);
    server.chat(json!({}));
    let cache = server.get("/v1/cache");
    let held = number(&cache["hits"]) + number(&cache["late"]);
    let want = held as f64 / number(&cache["accesses"]) as f64;
    assert!(number(&cache["late"]) > 0 && cache["hit_rate"].as_f64() < Some(want), "{cache}");
    for tally in [&cache, &cache["shadows"][0], &cache["recent"]["live"], &cache["recent"]["shadows"][0]] {
        assert!((tally["policy_hit_rate"].as_f64().unwrap() - want).abs() < 1e-12, "{tally}");
    }
}

#[test]
fn a_shadow_of_the_live_policy_gets_its_figures_with_drafts_prefetches_and_a_warm_start() {
    let bench = Bench::new();
    // The tiny model has too few layers for the default lead, and would get no prefetches.
    let policy = "precedent:lead=1:uploads=1";
    let options = format!("{CACHED} --cache-policy {policy} --shadow {policy} --cache-state state");
    for _cold_and_then_warm in 0..2 {
        let server = Server::start(&bench, &options);
        let own = server.chat(json!({"max_tokens": 200})).json()["cache"]["decode"].take();
        let recent = server.get("/v1/cache")["recent"].take();
        let live = &recent["live"];
        assert_eq!(*live, recent["shadows"][0]);
        assert_eq!(live["misses"], own["misses"]);
        assert!(number(&live["prefetches"]) > 0, "{live}");
        assert_eq!(live["fetches"], number(&live["misses"]) + number(&live["prefetches"]));
        server.stop();
    }
}

#[test]
fn old_tokens_leave_the_comparison_and_another_model_starts_it_afresh() {
    let bench = Bench::new();
    bench.write("models.ini", "[*]\nm = .\nspec-type = none\nmoe-cache-mib = 0.3\n[one]\n[two]\n");
    let server = Server::start(&bench, "-dev cpu -t 1 --models-preset models.ini");
    for _ in 0..20 {
        server.chat(json!({}));
    }
    // It has 512 tokens and the rest of a span, which is closed at the latest by the end of its second request.
    let tokens = number(&server.get("/v1/cache")["recent"]["tokens"]);
    assert!((512..512 + 2 * 39).contains(&tokens), "{tokens}");

    server.chat(json!({"model": "two"}));
    assert_eq!(server.get("/v1/cache")["recent"]["tokens"], 39);
    assert_eq!(server.get("/page/server")["current"]["name"], "two");
}

#[test]
fn markdown_is_rendered_with_html_as_text_and_only_safe_links() {
    let bench = Bench::new();
    let server = Server::start(&bench, CACHED);
    for (text, want) in [
        ("*a*\nb <img src=x onerror=f()>", "<p><em>a</em><br />\nb &lt;img src=x onerror=f()&gt;</p>"),
        ("<script>f()</script>", "<p class=\"literal\">&lt;script&gt;f()&lt;/script&gt;</p>"),
        ("[a](https://a.test/\"b)", "<p><a href=\"https://a.test/%22b\">a</a></p>"),
        ("[a](JavaScript:f())", "<p>a (JavaScript:f())</p>"),
        ("[a](java&#115;cript:f())", "<p>a (javascript:f())</p>"),
        ("[a](/v1/cache)", "<p>a (/v1/cache)</p>"),
        ("![a](http://a.test/b.png)", "<p><a href=\"http://a.test/b.png\">Image: a</a></p>"),
        ("![a](data:text/html,b)", "<p>Image: a (data:text/html,b)</p>"),
        ("```\"><b>\n<i>\n```", "<pre><code class=\"language-&quot;&gt;&lt;b&gt;\">&lt;i&gt;</code></pre>"),
    ] {
        assert_eq!(html_of(&server, text, true).trim_end(), want);
    }
    let table = html_of(&server, "|a|\n|-:|\n|1|", false);
    assert!(table.contains("<td class=\"right\">1</td>") && !table.contains("style"), "{table}");
}

#[test]
fn text_that_markdown_would_hide_is_shown_once_and_in_its_place() {
    let bench = Bench::new();
    let server = Server::start(&bench, CACHED);
    for (text, want) in [
        (
            "Sources:\n\n[1]: https://a.test\n[Note]: important",
            "<p>Sources:</p><p class=\"literal\">[1]: https://a.test[Note]: important</p>",
        ),
        ("[a]: b\n[a]: <i>\nc", "<p class=\"literal\">[a]: b[a]: &lt;i&gt;</p><p>c</p>"),
        ("> [é]: b\n\nc", "<blockquote><p class=\"literal\">[é]: b</p></blockquote><p>c</p>"),
        ("- [a]: b\n- c", "<ul><li><p class=\"literal\">[a]: b</p></li><li>c</li></ul>"),
        ("- \\[a]: b\n- `[c]: d`", "<ul><li>[a]: b</li><li><code>[c]: d</code></li></ul>"),
        (
            "[a][]\n\n[a]: http://a.test 'b'",
            "<p><a href=\"http://a.test\">a</a></p><p class=\"literal\">[a]: http://a.test 'b'</p>",
        ),
        ("[a](http://a.test 'b')", "<p><a href=\"http://a.test\">a</a> (b)</p>"),
        ("[](http://a.test)", "<p><a href=\"http://a.test\">http://a.test</a></p>"),
        ("```sh as root\nls\n```", "<p class=\"literal\">as root</p><pre><code class=\"language-sh\">ls</code></pre>"),
        ("1. a\n7. b", "<ol><li value=\"1\">a</li><li value=\"7\">b</li></ol>"),
    ] {
        assert_eq!(html_of(&server, text, false).replace('\n', ""), want);
    }
    let table = html_of(&server, "|x|y|\n|-|-|\n|`a|b`|or, NEVER <b>|\n|1|2|\n|3|", false).replace('\n', "");
    let rows = "<tr><td>`a</td><td>b` | or, NEVER &lt;b&gt;</td></tr>\
                <tr><td>1</td><td>2</td></tr><tr><td>3</td><td></td></tr>";
    assert!(table.contains(rows), "{table}");
}

#[test]
fn code_is_coloured_on_request_and_within_limits() {
    let bench = Bench::new();
    let server = Server::start(&bench, CACHED);
    let block = |code: &str| format!("```json\n{code}\n```");
    let coloured = html_of(&server, &block("[\"<b>\"]"), true);
    assert!(coloured.contains("s-string") && coloured.contains("&lt;b&gt;"), "{coloured}");
    assert!(!html_of(&server, &block("[1]"), false).contains("<span"));
    assert!(!html_of(&server, &block(&"1".repeat(1001)), true).contains("<span"));
    assert!(!html_of(&server, &block(&"1\n".repeat(40_000)), true).contains("<span"));
    server.post("/page/markdown", &json!({"text": "a".repeat(300_000)})).assert_refused(400, "262144 bytes");
}

#[test]
fn the_page_needs_no_key_but_its_routes_do() {
    let bench = Bench::new();
    let server = Server::start(&bench, &format!("{CACHED} --api-key secret"));
    let page = server.send("GET /", "", "");
    assert_eq!(page.status, 200);
    assert!(page.head.contains("default-src 'none'") && !page.head.contains("unsafe"), "{}", page.head);
    for route in ["GET /page/server", "GET /page/cache", "POST /page/markdown"] {
        server.send(route, "", "").assert_refused(401, "API key");
    }
}
