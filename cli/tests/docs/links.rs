//! Links within the repository, and the headings that they name.

use std::path::Path;

use crate::page::{Page, root};

/// The links of `page` that lead nowhere.
pub fn faults(page: &Page, pages: &[Page]) -> Vec<String> {
    let links = page.links.iter().filter(|(_, link)| !link.contains("://"));
    let broken = links.filter(|(_, link)| !resolves(page, link, pages));
    broken.map(|(place, link)| format!("{place}: {link} leads nowhere")).collect()
}

fn resolves(page: &Page, link: &str, pages: &[Page]) -> bool {
    let (path, wanted) = link.split_once('#').unwrap_or((link, ""));
    let has_anchor = |page: &Page| page.headings.iter().any(|heading| anchor(heading) == wanted);
    if path.is_empty() {
        return has_anchor(page);
    }
    let folder = root().join(Path::new(&page.name).parent().unwrap());
    let Ok(target) = folder.join(path).canonicalize() else { return false };
    let is_target =
        |page: &Page| root().join(&page.name).canonicalize().is_ok_and(|it| it == target);
    wanted.is_empty() || pages.iter().any(|page| is_target(page) && has_anchor(page))
}

/// The name that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let is_dropped = |c: char| !c.is_alphanumeric() && !" -_".contains(c);
    heading.to_lowercase().replace(is_dropped, "").replace(' ', "-")
}
