//! A view of a JSON value that charges the validator for each look.
//!
//! The validator cannot be interrupted, and a recursive schema can make it take exponential time.
//! Once the budget is spent, every container and string appears empty, so it soon returns, and its
//! verdict is thrown away.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};

use jsonschema::JsonType;
use jsonschema::json::{Array, Json, Node, NodeIdentity, Object, SerdeJson, cmp, unique};
use serde_json::{Map, Number, Value};

use super::pattern::Cost;
use super::shape::weight;
use crate::limits::Budget;

thread_local! {
    /// Here because the validator makes nodes of properties' names with no context at hand.
    static METER: Cell<Meter> = const { Cell::new(Meter::new(0, 0, 0)) };
    static NAME_COST: RefCell<Cost> = const { RefCell::new(Cost::NONE) };
}

#[derive(Clone, Copy)]
pub(super) struct Meter {
    budget: Budget,
    toll: usize,
    error_cost: usize,
}

impl Meter {
    pub const fn new(steps: usize, toll: usize, error_cost: usize) -> Self {
        Self { budget: Budget::new(steps), toll, error_cost }
    }

    /// What `work` makes of `value`, unless it spends the budget.
    pub fn run<'a, T>(
        self,
        value: &'a Value,
        name_cost: &Cost,
        work: impl FnOnce(Seen<&'a Value>) -> T,
    ) -> Option<T> {
        METER.set(self);
        NAME_COST.set(*name_cost);
        let outcome = work(Seen(value));
        (!METER.get().budget.is_spent()).then_some(outcome)
    }
}

#[inline]
fn charge(cost: impl FnOnce(&Meter) -> usize) -> bool {
    let mut meter = METER.get();
    let allowed = !meter.budget.is_spent() && meter.budget.spend(cost(&meter));
    METER.set(meter);
    allowed
}

#[inline]
fn look<T>(seen: T) -> T {
    charge(|_| 1);
    seen
}

pub(super) struct Metered;

/// A value, a container or an iterator over one.
#[derive(Clone, Copy)]
pub(super) struct Seen<T>(T);

impl<'a> Seen<&'a Value> {
    /// The value, if it is a string and the budget can pay for matching it.
    pub fn string_for(self, cost: &Cost) -> Option<&'a Value> {
        let text = look(self.0.as_str())?;
        charge(|_| cost.steps(text).max(text.len() / 4)).then_some(self.0)
    }
}

impl Json for Metered {
    type Node<'a> = Seen<&'a Value>;
    type PreparedKey = String;
    type StringBuffer = ();

    const KEYS_PER_LOOKUP: usize = SerdeJson::KEYS_PER_LOOKUP;
    const SORTED_MEMBERS: bool = SerdeJson::SORTED_MEMBERS;
    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.to_owned()
    }

    fn with_string_node<T>((): &mut (), text: &str, f: impl FnOnce(Seen<&Value>) -> T) -> T {
        SerdeJson::with_string_node(&mut (), text, |value| f(Seen(value)))
    }
}

impl<'a> Node<'a, Metered> for Seen<&'a Value> {
    type Object = Seen<&'a Map<String, Value>>;
    type Array = Seen<&'a [Value]>;
    type Number = &'a Number;

    fn as_object(&self) -> Option<Self::Object> {
        look(Value::as_object(self.0).map(Seen))
    }

    fn as_array(&self) -> Option<Self::Array> {
        look(Value::as_array(self.0).map(|items| Seen(&items[..])))
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        let text = look(self.0.as_str())?;
        Some(Cow::Borrowed(if charge(|_| text.len() / 4) { text } else { "" }))
    }

    fn as_number(&self) -> Option<&'a Number> {
        look(Value::as_number(self.0))
    }

    fn as_boolean(&self) -> Option<bool> {
        look(self.0.as_bool())
    }

    fn is_null(&self) -> bool {
        look(Value::is_null(self.0))
    }

    fn json_type(&self) -> JsonType {
        look(Node::<SerdeJson>::json_type(&self.0))
    }

    fn equals_value(&self, expected: &Value) -> bool {
        charge(|_| weight(expected)) && cmp::equal(self.0, expected)
    }

    fn to_value(&self) -> Cow<'a, Value> {
        charge(|meter| meter.error_cost);
        Cow::Borrowed(self.0)
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Node::<SerdeJson>::identity(&self.0)
    }
}

impl<'a> Object<'a, Metered> for Seen<&'a Map<String, Value>> {
    type Node = Seen<&'a Value>;
    type MemberName = &'a str;
    type MembersIter = Seen<serde_json::map::Iter<'a>>;

    fn len(&self) -> usize {
        Map::len(self.0)
    }

    fn get(&self, key: &String) -> Option<Self::Node> {
        charge(|meter| meter.toll).then(|| Map::get(self.0, key).map(Seen))?
    }

    fn members(&self) -> Self::MembersIter {
        Seen(self.0.iter())
    }
}

impl<'a> Iterator for Seen<serde_json::map::Iter<'a>> {
    type Item = (&'a str, Seen<&'a Value>);

    fn next(&mut self) -> Option<Self::Item> {
        let (name, value) = self.0.next()?;
        let matching = NAME_COST.with_borrow(|cost| cost.steps(name));
        charge(|meter| matching.saturating_add(meter.toll + name.len() / 4))
            .then_some((name.as_str(), Seen(value)))
    }
}

impl<'a> Array<'a, Metered> for Seen<&'a [Value]> {
    type Node = Seen<&'a Value>;
    type ElementsIter = Seen<std::slice::Iter<'a, Value>>;

    fn len(&self) -> usize {
        <[Value]>::len(self.0)
    }

    fn elements(&self) -> Self::ElementsIter {
        Seen(self.0.iter())
    }

    fn is_unique(&self) -> bool {
        !charge(|_| self.0.iter().map(weight).sum()) || unique::is_unique(self.0)
    }
}

impl<'a> Iterator for Seen<std::slice::Iter<'a, Value>> {
    type Item = Seen<&'a Value>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().filter(|_| charge(|meter| meter.toll)).map(Seen)
    }
}
