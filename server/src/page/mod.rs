//! The page, and the routes that only it uses.
//!
//! Only `/` is served without an API key, so the page is one document. It is put together here from `page.html`, the
//! files in `style/`, and those in `script/`, which share one scope.

mod highlight;
mod markdown;
mod omissions;
mod state;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::response::{Html, IntoResponse};
use axum::routing::{get, post};

use crate::queue::Shared;

const MARKUP: &str = include_str!("page.html");

const STYLE: &str = concat!(
    include_str!("style/theme.css"),
    include_str!("style/layout.css"),
    include_str!("style/composer.css"),
    include_str!("style/dialogs.css"),
    include_str!("style/turns.css"),
    include_str!("style/markdown.css"),
    include_str!("style/cache.css"),
);

const SCRIPT: &str = concat!(
    include_str!("script/dom.js"),
    include_str!("script/notices.js"),
    include_str!("script/storage.js"),
    include_str!("script/api.js"),
    include_str!("script/server.js"),
    include_str!("script/server_view.js"),
    include_str!("script/chat.js"),
    include_str!("script/chats.js"),
    include_str!("script/reply.js"),
    include_str!("script/commands.js"),
    include_str!("script/obstacles.js"),
    include_str!("script/markdown.js"),
    include_str!("script/endings.js"),
    include_str!("script/turn_view.js"),
    include_str!("script/transcript.js"),
    include_str!("script/composer.js"),
    include_str!("script/chat_list.js"),
    include_str!("script/dialogs.js"),
    include_str!("script/panes.js"),
    include_str!("script/plots.js"),
    include_str!("script/policy_form.js"),
    include_str!("script/cache_panel.js"),
    include_str!("script/main.js"),
);

pub(crate) fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/", get(page))
        .route("/page/server", get(state::server))
        .route("/page/cache", get(state::cache))
        .route("/page/markdown", post(markdown::respond))
}

/// 32 hexadecimal digits that cannot be guessed: the standard library keys these hashes from the system's randomness.
fn random_id() -> String {
    let hasher = RandomState::new();
    format!("{:016x}{:016x}", hasher.hash_one(0), hasher.hash_one(1))
}

/// The browser runs only the script and the style that bear this response's nonce. So even if a model's HTML did get
/// into the page, it could neither run nor fetch anything.
async fn page() -> impl IntoResponse {
    let nonce = random_id();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let document = MARKUP
        .replace("<!-- style -->", &format!("<style nonce=\"{nonce}\">\n{STYLE}</style>"))
        .replace("<!-- script -->", &format!("<script type=\"module\" nonce=\"{nonce}\">\n{SCRIPT}</script>"));
    let headers = [
        (header::CONTENT_SECURITY_POLICY, policy),
        (header::REFERRER_POLICY, "no-referrer".to_owned()),
        (header::CACHE_CONTROL, "no-cache".to_owned()),
    ];
    (headers, Html(document))
}
