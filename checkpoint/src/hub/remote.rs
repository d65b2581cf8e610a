//! A repository on the hub: what files it has, and where each one is.
//!
//! The routes and headers are those of `list_repo_tree` in huggingface_hub's `hf_api.py`, and of
//! `get_hf_file_metadata` in its `file_download.py`.

use std::ops::Range;
use std::path::PathBuf;

use hf_hub::repository::RepoTreeEntry;
use reqwest::Url;
use reqwest::header::HeaderMap;

use super::cache::repo_folder;
use super::client::{Client, header};
use super::download::Download;
use super::environment::Environment;
use super::is_within;
use super::request::Request;
use super::verify::{Expected, is_hash};
use crate::Progress;

const BRANCH: &str = "main";
/// The hub lists a thousand files on a page.
const MOST_PAGES: usize = 100;

pub(super) struct Remote {
    client: Client,
    /// `owner/repo` as it was typed. The cache keeps that name even if the hub now has another.
    repo: String,
    /// The repository's folder in the cache.
    folder: PathBuf,
    files: Vec<Listed>,
    /// The first file goes by the branch's name, and fixes the commit of the others.
    commit: Option<String>,
    is_for_sidecar: bool,
    progress: Progress,
}

struct Listed {
    name: String,
    size: u64,
    /// The hash of a small file, which Git itself stores.
    git_hash: Option<String>,
}

impl Remote {
    pub(super) fn list(request: &Request, environment: &Environment) -> Result<Self, String> {
        let mut client = Client::new(request.token, environment, request.progress)?;
        client.retries = request.retries;
        Ok(Self {
            files: list_files(&client, request)?,
            client,
            repo: request.repo.into(),
            folder: repo_folder(request.caches.for_download(request.repo), request.repo),
            commit: None,
            is_for_sidecar: request.is_for_sidecar,
            progress: request.progress.clone(),
        })
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.files.iter().map(|file| file.name.clone()).collect()
    }

    pub(super) fn size(&self, name: &str) -> Result<u64, String> {
        Ok(self.listed(name)?.size)
    }

    fn listed(&self, name: &str) -> Result<&Listed, String> {
        self.files.iter().find(|file| file.name == name).ok_or_else(|| format!("it has no {name}"))
    }

    fn url(&self, name: &str) -> Url {
        let revision = self.commit.as_deref().unwrap_or(BRANCH);
        self.client.url(&format!("{}/resolve/{revision}/{name}", self.repo))
    }

    /// A file's path in the cache, once it is there and has passed its check.
    pub(super) fn fetch(&mut self, name: &str) -> Result<PathBuf, String> {
        // A large file's metadata is on the redirect to its file server.
        let headers = self.client.head(&self.url(name), |headers| hash_in(headers).is_some())?;
        let lacks = |what| format!("the hub gives no {what} for {name}; check HF_ENDPOINT");
        let commit = self.commit.clone().or_else(|| commit_in(&headers)).ok_or_else(|| lacks("commit"))?;
        self.commit = Some(commit.clone());

        let listed = self.listed(name)?;
        let hash = hash_in(&headers).or_else(|| listed.git_hash.clone()).ok_or_else(|| lacks("hash"))?;
        // Content-Length may be that of a redirect's own text, or of a compressed body.
        let size = header(&headers, "x-linked-size").and_then(|size| size.parse().ok()).unwrap_or(listed.size);
        let download = Download {
            client: &self.client,
            url: self.url(name),
            folder: &self.folder,
            commit: &commit,
            is_sidecar: self.is_for_sidecar,
            file: Expected { name, size, hash: &hash },
            progress: &self.progress,
        };
        download.into_cache()
    }

    /// Some bytes near the start of a file. They are neither checked nor kept.
    pub(super) fn read(&self, name: &str, range: Range<u64>) -> Result<Vec<u8>, String> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let bytes = self.client.read(&self.url(name), Some(range.clone()))?.bytes;
        if bytes.len() as u64 != range.end - range.start {
            return Err(format!("the hub sends less of {name} than it lists; try again"));
        }
        Ok(bytes)
    }
}

fn list_files(client: &Client, request: &Request) -> Result<Vec<Listed>, String> {
    let mut url = client.url(&format!("api/models/{}/tree/{BRANCH}", request.repo));
    url.set_query(Some("recursive=true"));
    let mut files = Vec::new();
    for page in 0..MOST_PAGES {
        let answer = client.read(&url, None)?;
        if page == 0
            && let Some(new_name) = repo_in(&answer.url).filter(|name| *name != request.repo)
        {
            request.progress.notice(&format!("{} is now named {new_name} on the hub", request.repo));
        }
        let entries: Vec<RepoTreeEntry> = serde_json::from_slice(&answer.bytes).map_err(|error| {
            format!("the hub's answer is no list of files ({error}); check HF_ENDPOINT and any proxy")
        })?;
        for entry in entries {
            if let RepoTreeEntry::File { path, size, oid, lfs, .. } = entry
                && is_within(&path)
            {
                let git_hash = (lfs.is_none() && is_hash(&oid)).then_some(oid);
                files.push(Listed { name: path, size, git_hash });
            }
        }
        match next_page(&answer.headers).and_then(|link| answer.url.join(link).ok()) {
            Some(next) => url = next,
            None => return Ok(files),
        }
    }
    Err(format!(
        "its list of files is over the limit of {MOST_PAGES} pages; download it by other means, and give its path"
    ))
}

/// The repository that a listing's address names.
fn repo_in(url: &Url) -> Option<&str> {
    let (_, route) = url.path().split_once("/api/models/")?;
    Some(route.rsplit_once("/tree/")?.0)
}

/// Reads `Link: <ADDRESS>; rel="next"`, which may stand among other links.
fn next_page(headers: &HeaderMap) -> Option<&str> {
    let is_next = |parameters: &str| parameters.replace(['"', ' '], "").contains("rel=next");
    let values = headers.get_all("link").iter().filter_map(|value| value.to_str().ok());
    let mut links = values.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
    links.find_map(|(address, parameters)| is_next(parameters).then_some(address))
}

fn commit_in(headers: &HeaderMap) -> Option<String> {
    header(headers, "x-repo-commit").filter(|commit| is_hash(commit)).map(str::to_owned)
}

/// The hash in an ETag. A server that compresses marks the tag as weak, `W/"HASH"`, or extends it, `"HASH-gzip"`.
fn hash_in(headers: &HeaderMap) -> Option<String> {
    // A file server's ETag may look like a hash and is none. Only the hub also names a commit.
    commit_in(headers)?;
    let tag = header(headers, "x-linked-etag").or(header(headers, "etag"))?;
    let hash = tag.trim_start_matches("W/").trim_matches('"').split('-').next()?;
    is_hash(hash).then(|| hash.to_lowercase())
}
