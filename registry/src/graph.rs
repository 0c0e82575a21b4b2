//! Orders a directed graph without recursion, so that its depth cannot exhaust the stack.

/// Every node, each after all those it has an edge to. The error is a node on a cycle.
pub(crate) fn dependency_order(edges: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    #[derive(Clone, Copy, PartialEq)]
    enum Mark {
        New,
        Open,
        Done,
    }
    let mut marks = vec![Mark::New; edges.len()];
    let mut order = Vec::with_capacity(edges.len());
    for start in 0..edges.len() {
        if marks[start] == Mark::Done {
            continue;
        }
        marks[start] = Mark::Open;
        let mut stack = vec![(start, edges[start].iter())];
        while let Some((node, rest)) = stack.last_mut() {
            match rest.next() {
                Some(&next) if marks[next] == Mark::Open => return Err(next),
                Some(&next) if marks[next] == Mark::New => {
                    marks[next] = Mark::Open;
                    stack.push((next, edges[next].iter()));
                }
                Some(_) => {}
                None => {
                    marks[*node] = Mark::Done;
                    order.push(*node);
                    stack.pop();
                }
            }
        }
    }
    Ok(order)
}
