//! A Markdown page, as its code, links and headings.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// The repository.
pub fn root() -> PathBuf {
    let package = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&package).parent().unwrap().to_owned()
}

/// The README, `CONTRIBUTING.md` and `docs/`.
pub fn manual() -> Vec<Page> {
    let mut names = vec!["README.md".to_owned(), "CONTRIBUTING.md".to_owned()];
    names.extend(names_in("docs").into_iter().filter(|name| name.ends_with(".md")));
    names.iter().map(|name| Page::read(name)).collect()
}

/// The manual, and the READMEs of the folders.
pub fn all() -> Vec<Page> {
    let folders = names_in("").into_iter().chain(names_in("examples"));
    let readmes = folders.map(|folder| format!("{folder}/README.md"));
    let readmes = readmes.filter(|name| root().join(name).exists());
    manual().into_iter().chain(readmes.map(|name| Page::read(&name))).collect()
}

fn names_in(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(root().join(folder)).unwrap();
    let paths = entries.map(|entry| Path::new(folder).join(entry.unwrap().file_name()));
    paths.map(|path| path.display().to_string()).collect()
}

#[derive(Default)]
pub struct Page {
    /// Its path in the repository.
    pub name: String,
    pub blocks: Vec<Block>,
    /// Code within the text, after its `NAME:LINE`.
    pub spans: Vec<(String, String)>,
    /// The targets of links and images, after their `NAME:LINE`.
    pub links: Vec<(String, String)>,
    pub headings: Vec<String>,
}

impl Page {
    fn read(name: &str) -> Self {
        Self::parse(name, &fs::read_to_string(root().join(name)).unwrap())
    }

    pub fn parse(name: &str, source: &str) -> Self {
        let mut page = Self { name: name.into(), ..Self::default() };
        // The text since the last heading or block began.
        let mut text = String::new();
        for (event, range) in Parser::new_ext(source, Options::ENABLE_TABLES).into_offset_iter() {
            let place = || format!("{name}:{}", source[..range.start].matches('\n').count() + 1);
            match event {
                Event::Start(Tag::CodeBlock(fence)) => {
                    let kind = match fence {
                        CodeBlockKind::Fenced(info) => Kind::parse(&info),
                        CodeBlockKind::Indented => Kind::Unknown,
                    };
                    page.blocks.push(Block { place: place(), kind, text: String::new() });
                    text.clear();
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.last_mut().unwrap().text = text.clone()
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.headings.push(text.clone()),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push((place(), dest_url.to_string()));
                }
                Event::Code(code) => {
                    text.push_str(&code);
                    page.spans.push((place(), code.to_string()));
                }
                Event::Text(more) => text.push_str(&more),
                _ => {}
            }
        }
        page
    }
}

/// What the words after a block's opening fence say of it.
pub enum Kind {
    /// Commands to run, if the program that it `needs` is installed.
    Run {
        shows_output: bool,
        needs: Option<String>,
    },
    /// Commands that cannot run here.
    Shell {
        tested_by: Option<String>,
    },
    /// A Kubernetes pod that runs `asof`.
    Pod,
    Rust,
    Json,
    Text,
    Unknown,
}

impl Kind {
    fn parse(info: &str) -> Self {
        match info.split([' ', '=']).collect::<Vec<_>>()[..] {
            [shell @ ("sh" | "console")] => {
                Self::Run { shows_output: shell == "console", needs: None }
            }
            [shell @ ("sh" | "console"), "needs", program] => {
                Self::Run { shows_output: shell == "console", needs: Some(program.into()) }
            }
            ["sh", "tested-by", path] => Self::Shell { tested_by: Some(path.into()) },
            ["sh", "untested"] => Self::Shell { tested_by: None },
            ["yaml", "untested"] => Self::Pod,
            ["rust"] => Self::Rust,
            ["json"] => Self::Json,
            ["text"] => Self::Text,
            _ => Self::Unknown,
        }
    }
}

pub struct Block {
    /// `NAME:LINE`.
    pub place: String,
    pub kind: Kind,
    pub text: String,
}

/// One line for the shell.
pub struct Command {
    pub line: String,
    /// Its standard output, if the page shows that.
    pub output: Option<String>,
}

impl Block {
    pub fn commands(&self) -> Vec<Command> {
        let shows_output = matches!(self.kind, Kind::Run { shows_output: true, .. });
        let mut commands: Vec<Command> = Vec::new();
        for line in self.text.replace("\\\n", "").lines().filter(|line| !line.is_empty()) {
            if !shows_output {
                commands.push(Command { line: line.into(), output: None });
            } else if let Some(line) = line.strip_prefix("$ ") {
                commands.push(Command { line: line.into(), output: Some(String::new()) });
            } else {
                let output = commands.last_mut().and_then(|command| command.output.as_mut());
                let output = output.unwrap_or_else(|| panic!("{}: no prompt", self.place));
                output.extend([line, "\n"]);
            }
        }
        commands
    }
}
