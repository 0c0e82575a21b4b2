//! Spells a type's name as briefly as Protobuf's scoping allows: the innermost match wins.

use std::collections::BTreeSet;

use prost_reflect::DescriptorPool;

use super::join;

/// Words that mean something else where a type's name may start.
const KEYWORDS: &str = "bool bytes double enum extend extensions fixed32 fixed64 float group int32 \
    int64 map message oneof option optional repeated required reserved sfixed32 sfixed64 sint32 \
    sint64 stream string uint32 uint64";

/// Every full name that could hide another of the same last part.
pub(super) fn symbols(pool: &DescriptorPool) -> BTreeSet<String> {
    let mut symbols = BTreeSet::new();
    for file in pool.files() {
        symbols.extend(scopes(file.package_name()).map(str::to_owned));
    }
    for message in pool.all_messages() {
        symbols.insert(message.full_name().to_owned());
        symbols.extend(message.fields().map(|field| field.full_name().to_owned()));
        symbols.extend(message.oneofs().map(|oneof| oneof.full_name().to_owned()));
    }
    for one in pool.all_enums() {
        symbols.insert(one.full_name().to_owned());
        symbols.extend(one.values().map(|value| value.full_name().to_owned()));
    }
    for service in pool.services() {
        symbols.insert(service.full_name().to_owned());
        symbols.extend(service.methods().map(|method| method.full_name().to_owned()));
    }
    symbols.extend(pool.all_extensions().map(|extension| extension.full_name().to_owned()));
    symbols
}

/// `scope` and those around it, out to the root.
fn scopes(scope: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(scope), |scope| {
        (!scope.is_empty()).then(|| scope.rsplit_once('.').map_or("", |(outer, _)| outer))
    })
}

/// The shortest name for `absolute` inside `scope`. Another package is always spelt in full.
pub(super) fn shortest<'a>(
    absolute: &'a str,
    scope: &str,
    package: &str,
    symbols: &BTreeSet<String>,
) -> &'a str {
    let Some(full) = absolute.strip_prefix('.') else { return absolute };
    let bases = scopes(scope).filter(|base| base.len() >= package.len() || base.is_empty());
    let mut spellings = bases.filter_map(|base| match base {
        "" => Some((base, full)),
        _ => Some((base, full.strip_prefix(base)?.strip_prefix('.')?)),
    });
    let clear = spellings.find(|(base, name)| {
        let first = name.split('.').next().unwrap_or_default();
        let found = scopes(scope).find(|scope| symbols.contains(&join(scope, first)));
        found == Some(base) && KEYWORDS.split(' ').all(|keyword| keyword != first)
    });
    clear.map_or(absolute, |(_, name)| name)
}
