//! The Hugging Face Hub: `hf://[datasets/]OWNER/NAME[@REVISION]/PATH`.
//!
//! A revision is turned into its commit when a name is parsed, so nothing that is pushed later changes a run.

use std::path::Path;

use http::HeaderMap;
use loader_base::process::env_var;
use loader_base::{Kind, Result, ensure, error};
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::address::web_url;
use super::client::{Client, check_endpoint};
use super::remote::{RESERVED_IN_PATHS, Remote};
use super::{Listed, Location};

const ENDPOINT: &str = "https://huggingface.co";
const KINDS: [&str; 4] = ["datasets", "spaces", "models", "buckets"];
const COMMIT_DIGITS: usize = 40;

pub fn endpoint() -> Result<Url> {
    let endpoint = env_var("HF_ENDPOINT").unwrap_or_else(|| ENDPOINT.into());
    check_endpoint(&endpoint).and_then(|()| web_url(&endpoint)).map_err(|error| error.at("HF_ENDPOINT"))
}

/// Returns whether the Hub's token may go to this server.
pub fn serves(url: &Url) -> bool {
    [endpoint(), web_url(ENDPOINT)].into_iter().flatten().any(|hub| hub.origin() == url.origin())
}

pub fn may_be_token(text: &str) -> bool {
    text.trim_start().starts_with("hf_")
}

fn is_switched_on(variable: &str) -> bool {
    loader_base::process::env_switch(variable) == Some(true)
}

pub fn refuse_if_offline() -> Result<()> {
    ensure!(
        !is_switched_on("HF_HUB_OFFLINE"),
        Usage,
        "HF_HUB_OFFLINE forbids requests to the Hub; unset it, or name a local copy"
    );
    Ok(())
}

/// Returns the token that huggingface_hub would send.
pub fn stored_token() -> Option<String> {
    if is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let path = |variable| Some(Location::local(Path::new(&env_var(variable)?)).ok()?.path()?.to_owned());
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = || path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    let file = || path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let token = env_var("HF_TOKEN")
        .or_else(|| env_var("HUGGING_FACE_HUB_TOKEN"))
        .or_else(|| std::fs::read_to_string(file()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Splits what follows `hf://` into `[KIND/]OWNER/NAME@REVISION`, with no slash in the revision, and the path.
pub fn split(text: &str) -> Result<(String, &str)> {
    let (kind, rest) =
        text.split_once('/').filter(|(kind, _)| KINDS.contains(kind)).unwrap_or(("models", text));
    let mut parts = rest.splitn(3, '/');
    let [owner, name, mut path] = std::array::from_fn(|_| parts.next().unwrap_or_default());
    let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
    let is_name = |name: &str| {
        !matches!(name, "" | "." | "..")
            && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c))
    };
    ensure!(
        is_name(owner) && is_name(name) && !revision.is_empty(),
        Usage,
        "it does not name a repository; write it as hf://datasets/OWNER/NAME/PATH, or NAME@REVISION"
    );
    let mut revision = percent_decode_str(revision).decode_utf8_lossy().into_owned();
    // Only these revisions may be written with their slashes.
    if revision == "refs" && (path.starts_with("convert/") || path.starts_with("pr/")) {
        let end = path.match_indices('/').nth(1).map_or(path.len(), |(at, _)| at);
        revision = format!("refs/{}", &path[..end]);
        path = &path[end..];
    }
    let path = path.trim_matches('/');
    ensure!(!path.split('/').any(|part| part == ".."), Usage, "a path on the Hub may not hold `..`");
    // A bucket has no revisions.
    if kind == "buckets" {
        return Ok((format!("buckets/{owner}/{name}"), path));
    }
    let kind = if kind == "models" { String::new() } else { format!("{kind}/") };
    let revision = as_one_segment(&revision);
    Ok((format!("{kind}{owner}/{name}@{revision}"), path))
}

/// Returns the repository and the revision of a host that [`split`] made.
fn parts(host: &str) -> (&str, &str) {
    host.split_once('@').unwrap_or((host, ""))
}

fn is_commit(revision: &str) -> bool {
    revision.len() == COMMIT_DIGITS && revision.bytes().all(|c| c.is_ascii_hexdigit())
}

fn is_bucket(host: &str) -> bool {
    !host.contains('@')
}

pub fn is_pinned(host: &str) -> bool {
    is_bucket(host) || is_commit(parts(host).1)
}

fn url(origin: &Url, path: &str) -> Result<Url> {
    web_url(&format!("{}/{path}", origin.as_str().trim_end_matches('/')))
}

/// Encodes a path, with its slashes.
fn as_one_segment(path: &str) -> String {
    utf8_percent_encode(path, RESERVED_IN_PATHS).to_string().replace('/', "%2F")
}

pub fn file_url(origin: &Url, host: &str, key: &str) -> Result<Url> {
    if is_bucket(host) {
        return url(origin, &format!("{host}/resolve/{}", as_one_segment(key)));
    }
    let (repository, revision) = parts(host);
    url(origin, &format!("{repository}/resolve/{revision}/{}", utf8_percent_encode(key, RESERVED_IN_PATHS)))
}

fn api_url(origin: &Url, host: &str, verb: &str, rest: &str) -> Result<Url> {
    let (repository, revision) = parts(host);
    let kind = if repository.matches('/').count() == 1 { "models/" } else { "" };
    let slash = if is_bucket(host) { "" } else { "/" };
    url(origin, &format!("api/{kind}{repository}/{verb}{slash}{revision}{rest}"))
}

async fn call<T: DeserializeOwned>(remote: &Remote, url: &Url) -> Result<(HeaderMap, T)> {
    let origin = remote.origin();
    let attempt = |client: std::sync::Arc<Client>| async move {
        let Client::Web(web) = &*client else { unreachable!("the Hub has a web client") };
        web.call(origin, url).await
    };
    let (headers, body) = remote.retried(None, attempt).await?;
    Ok((headers, serde_json::from_slice(&body).map_err(|_| not_the_hub())?))
}

fn not_the_hub() -> loader_base::Error {
    error!(Storage, "the server does not answer as the Hub does; check HF_ENDPOINT")
}

/// Returns the repository's host, with the commit that its revision stands for now.
pub async fn pin(repository: &Remote) -> Result<String> {
    #[derive(Deserialize)]
    struct Revision {
        sha: String,
    }
    let host = repository.host();
    let url = api_url(repository.origin(), host, "revision", "?expand=sha")?;
    let (_, Revision { sha }) = call(repository, &url).await?;
    if is_commit(&sha) { Ok(format!("{}@{sha}", parts(host).0)) } else { Err(not_the_hub()) }
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    /// The hash of a file in a repository. A file in a bucket has only `xet_hash`.
    oid: Option<String>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

pub async fn list(folder: &Remote, recursive: bool) -> Result<Vec<Listed>> {
    let prefix = if folder.key.is_empty() { String::new() } else { format!("{}/", folder.key) };
    // A bucket is listed by the start of its names, and a repository by folder.
    let path = as_one_segment(if is_bucket(folder.host()) { &prefix } else { &folder.key });
    let rest = format!("{}{path}?recursive={recursive}&expand=false", if path.is_empty() { "" } else { "/" });
    let mut next = Some(api_url(folder.origin(), folder.host(), "tree", &rest)?);
    let mut files = Vec::new();
    while let Some(page) = next {
        let (headers, entries): (_, Vec<TreeEntry>) = match call(folder, &page).await {
            Err(error) if error.kind() == Kind::NotFound && files.is_empty() => break,
            other => other?,
        };
        files.extend(entries.iter().filter(|entry| entry.kind == "file").filter_map(|entry| {
            // The Hub reports no time for a file. This stand-in is before any real time, and changes with the contents.
            let hash = entry.oid.as_deref().or(entry.xet_hash.as_deref()).unwrap_or_default();
            let changed = -i64::from(xxhash_rust::xxh3::xxh3_64(hash.as_bytes()) as u32);
            Some(Listed {
                name: entry.path.strip_prefix(&prefix)?.as_bytes().into(),
                size: entry.size,
                changed,
            })
        }));
        next = next_page(&headers).and_then(|link| page.join(link).ok());
        if next.as_ref() == Some(&page) {
            return Err(not_the_hub());
        }
    }
    Ok(files)
}

/// Returns the URL in `Link: <URL>; rel="next"`.
fn next_page(headers: &HeaderMap) -> Option<&str> {
    let values = headers.get_all(http::header::LINK).iter().filter_map(|value| value.to_str().ok());
    let mut links = values.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next")).map(|(url, _)| url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_huggingface_hub_reads_them() {
        let cases = [
            ("datasets/o/n", "datasets/o/n@main", ""),
            ("datasets/o/n@v1.0/a/b@c.tar", "datasets/o/n@v1.0", "a/b@c.tar"),
            ("datasets/o/n@refs/convert/parquet/a/", "datasets/o/n@refs%2Fconvert%2Fparquet", "a"),
            ("datasets/o/n@refs/pr/7", "datasets/o/n@refs%2Fpr%2F7", ""),
            ("datasets/o/n@my%2Fbranch/a", "datasets/o/n@my%2Fbranch", "a"),
            ("o/n/tokenizer.json", "o/n@main", "tokenizer.json"),
            ("models/o/n", "o/n@main", ""),
            ("buckets/o/n/a/b.tar", "buckets/o/n", "a/b.tar"),
        ];
        for (text, host, path) in cases {
            assert_eq!(split(text).unwrap(), (host.to_owned(), path));
        }
        for wrong in ["", "datasets/o", "datasets/o/*/a", "datasets/o/n@/a", "datasets/o/n/../../x"] {
            assert!(split(wrong).is_err(), "{wrong}");
        }
    }
}
