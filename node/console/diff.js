// The difference between two texts, line by line.

/** @typedef {{change: 'same' | 'added' | 'removed', text: string}} Line */

/** Where the changed parts' lengths multiply to more, one is shown as replacing the other. */
const MAX_CELLS = 4_000_000

/**
 * @param {Line['change']} change
 * @param {string[]} lines
 */
const marked = (change, lines) => lines.map((text) => ({ change, text }))

/**
 * By their longest common subsequence.
 *
 * @param {string[]} a
 * @param {string[]} b
 * @returns {Line[]}
 */
function align(a, b) {
  if (a.length * b.length > MAX_CELLS) return [...marked('removed', a), ...marked('added', b)]
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1))
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] =
        a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1])
    }
  }
  /** @type {Line[]} */
  const lines = []
  let [i, j] = [0, 0]
  while (i < a.length && j < b.length) {
    if (a[i] === b[j]) {
      lines.push({ change: 'same', text: a[i++] })
      j++
    } else if (common[i + 1][j] >= common[i][j + 1]) lines.push({ change: 'removed', text: a[i++] })
    else lines.push({ change: 'added', text: b[j++] })
  }
  return [...lines, ...marked('removed', a.slice(i)), ...marked('added', b.slice(j))]
}

/**
 * @param {string} before
 * @param {string} after
 * @returns {Line[]}
 */
export function difference(before, after) {
  const [a, b] = [before.split('\n'), after.split('\n')]
  const shorter = Math.min(a.length, b.length)
  let [head, tail] = [0, 0]
  while (head < shorter && a[head] === b[head]) head++
  while (head + tail < shorter && a.at(-1 - tail) === b.at(-1 - tail)) tail++
  const middle = align(a.slice(head, a.length - tail), b.slice(head, b.length - tail))
  return [
    ...marked('same', a.slice(0, head)),
    ...middle,
    ...marked('same', a.slice(a.length - tail)),
  ]
}
