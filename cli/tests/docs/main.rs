//! The manual does what it says: its commands run, its code compiles, and its links lead somewhere.
//!
//! Invariant: no code block goes unchecked. One of a kind that [`page::Kind`] does not know fails.
//! `CONTRIBUTING.md` describes the kinds.

mod links;
mod page;
mod rust;
mod session;
#[path = "../support/mod.rs"]
mod support;
mod usage;

use std::{sync::Mutex, thread};

use page::{Kind, Page};

/// Reports every fault at once, since one change often outdates several pages.
#[track_caller]
fn assert_none(faults: impl IntoIterator<Item = String>) {
    let faults: Vec<_> = faults.into_iter().collect();
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

#[test]
fn each_page_runs_from_top_to_bottom() {
    let mut pages = page::manual();
    pages.retain(|page| page.blocks.iter().any(|block| matches!(block.kind, Kind::Run { .. })));
    assert!(pages.len() >= 10, "only {} pages have commands", pages.len());
    let (pages, faults) = (Mutex::new(pages), Mutex::new(Vec::new()));
    let next = || pages.lock().unwrap().pop();
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while let Some(page) = next() {
                    let fault = session::run(&page).err();
                    faults.lock().unwrap().extend(fault);
                }
            });
        }
    });
    assert_none(faults.into_inner().unwrap());
}

#[test]
fn blocks_that_are_not_run_are_checked() {
    assert_none(page::manual().iter().flat_map(block_faults));
}

#[test]
fn commands_and_paths_in_the_text_exist() {
    let mut help = usage::Help::default();
    let mut faults = Vec::new();
    for page in page::all() {
        for (place, span) in &page.spans {
            faults.extend(help.check_mention(span).err().map(|why| format!("{place}: {why}")));
        }
    }
    assert_none(faults);
}

#[test]
fn links_lead_somewhere() {
    let pages = page::all();
    assert_none(pages.iter().flat_map(|page| links::faults(page, &pages)));
}

#[test]
fn a_wrong_page_is_caught() {
    let page = |text: &str| Page::parse("docs/wrong.md", text);
    for (text, fault) in [
        ("    asof status", "unknown kind"),
        ("```python\npass\n```", "unknown kind"),
        ("```text\nasof status\n```", "holds a command"),
        ("```json\n{\n```", "EOF"),
        ("```rust\nclient.no_such_call();\n```", "rust.rs"),
        ("```sh tested-by=no/such/script\ntrue\n```", "no/such/script"),
        ("```sh untested\ndeploy/no-such-script\n```", "no-such-script"),
        ("```sh untested\ntrue | asof produce events --no-such-flag\n```", "--no-such-flag"),
        ("```sh untested\nasof status --timeout soon\n```", "soon"),
        ("```yaml untested\nargs: [node, no-such-command]\n```", "no-such-command"),
    ] {
        assert!(block_faults(&page(text)).concat().contains(fault), "{text}");
    }
    let pages = [page("# Here\n[a](#here) [b](#there) [c](nowhere.md)")];
    assert_eq!(links::faults(&pages[0], &pages).len(), 2);
    for span in ["asof topic shred", "asof topic create --colour", "node/src/nothing.rs"] {
        assert!(usage::Help::default().check_mention(span).is_err(), "{span}");
    }
    for (text, fault) in [
        ("asof consume nothing --to-end", "exited with"),
        ("false; true", "exited with 1"),
        ("true # exits 3", "exited with 0"),
        ("$ echo one\ntwo", "printed"),
    ] {
        let kind = if text.starts_with('$') { "console" } else { "sh" };
        let text = format!("```sh\nasof dev --nodes 1\n```\n```{kind}\n{text}\n```");
        assert!(session::run(&page(&text)).unwrap_err().contains(fault), "{text}");
    }
}

/// What is wrong with a page's blocks, as far as that shows without a cluster.
fn block_faults(page: &Page) -> Vec<String> {
    let check = |block: &page::Block| match &block.kind {
        Kind::Run { needs: None, .. } => Ok(()),
        Kind::Run { needs: Some(_), .. } => usage::check_commands(block),
        Kind::Shell { tested_by } => {
            tested_by.as_deref().map_or(Ok(()), usage::check_path)?;
            usage::check_commands(block)
        }
        Kind::Pod => usage::check_pod(&block.text),
        Kind::Rust => rust::check(&block.text),
        Kind::Json => block.text.lines().try_for_each(|line| {
            serde_json::from_str::<serde_json::Value>(line).map(drop).map_err(|why| why.to_string())
        }),
        Kind::Text => {
            let is_command = |line: &str| line.starts_with("asof ") || line.starts_with("$ ");
            if block.text.lines().any(is_command) {
                Err("it holds a command".into())
            } else {
                Ok(())
            }
        }
        Kind::Unknown => Err("a block of unknown kind: see CONTRIBUTING.md".into()),
    };
    let fault = |block: &page::Block| Some(format!("{}: {}", block.place, check(block).err()?));
    page.blocks.iter().filter_map(fault).collect()
}
