// Building pages. Invariant: a string only ever becomes a text node or an attribute's value, and
// every link is made here, from a page's name and encoded parameters.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Values */

/** @param {Child[]} children */
function nodes(children) {
  const shown = children.flat().filter((it) => it !== false && it !== null && it !== undefined)
  return shown.map((it) => (it instanceof Node ? it : String(it)))
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {string | Values} attributes A string gives the classes.
 * @param {Child[]} children
 */
function furnish(element, attributes, children) {
  const all = typeof attributes === 'string' ? { class: attributes || null } : attributes
  for (const [name, value] of stated(all)) element.setAttribute(name, value)
  element.append(...nodes(children))
  return element
}

/** @param {Values} values */
function stated(values) {
  const entries = Object.entries(values).filter(([, it]) => (it ?? false) !== false)
  return entries.map(([name, value]) => [name, String(value)])
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {string | Values} [attributes]
 * @param {Child[]} children
 */
export function h(tag, attributes = '', ...children) {
  return furnish(document.createElement(tag), attributes, children)
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {string | Values} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes, ...children) {
  return furnish(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children)
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...nodes(children))
}

/**
 * Keeps `element` showing the latest data. What has not changed is not drawn again, so that a
 * selection or the focus outlives a refresh.
 *
 * @template T
 * @param {Element} element
 * @param {(data: T) => Child} draw
 * @returns {(data: T) => void}
 */
export function showing(element, draw) {
  let last = ''
  return (data) => {
    const now = JSON.stringify(data)
    if (now !== last) fill(element, draw(data))
    last = now
  }
}

/** @param {Values} values */
export function query(values) {
  const text = new URLSearchParams(stated(values)).toString()
  return text && `?${text}`
}

/**
 * @param {string} page
 * @param {Values} values
 */
export function address(page, values) {
  return `#/${page}${query(values)}`
}

/**
 * @param {string} page
 * @param {Values} values
 * @param {Child[]} children
 */
export function link(page, values, ...children) {
  return h('a', { href: address(page, values) }, ...children)
}

/**
 * @param {string} label
 * @param {() => void} act
 */
export function button(label, act) {
  const element = h('button', { type: 'button' }, label)
  element.addEventListener('click', act)
  return element
}

/**
 * @param {string[]} headings One that begins with # heads a column of numbers.
 * @param {Child[][]} rows
 */
export function table(headings, rows) {
  const kinds = headings.map((heading) => (heading.startsWith('#') ? 'number' : ''))
  const head = headings.map((heading, i) => h('th', kinds[i], heading.replace(/^#/, '')))
  const body = rows.map((row) =>
    h(
      'tr',
      '',
      row.map((cell, i) => h('td', kinds[i], cell)),
    ),
  )
  return h(
    'div',
    'scrolls',
    h('table', '', h('thead', '', h('tr', '', head)), h('tbody', '', body)),
  )
}

/**
 * @param {Child} title
 * @param {Child[]} children
 */
export function card(title, ...children) {
  return h('section', 'card', h('h2', '', title), ...children)
}

/**
 * @param {string} kind
 * @param {Child[]} children
 */
export function badge(kind, ...children) {
  return h('span', `badge ${kind}`, ...children)
}

/**
 * What a page says in place of an empty list.
 *
 * @param {string} message
 * @param {string} [command] One that would fill it.
 */
export function empty(message, command) {
  return h('div', 'empty', h('p', '', message), command && h('code', '', command))
}

const SHOWN_ROWS = 50

/**
 * A box that narrows a long list by name, and calls `changed` when it is typed in.
 *
 * @param {string} label
 * @param {() => void} changed
 */
export function finder(label, changed) {
  const input = h('input', { type: 'search', placeholder: label, 'aria-label': label })
  const note = h('span', 'muted')
  input.addEventListener('input', changed)
  return {
    element: h('div', 'toolbar', input, note),
    /**
     * @template {{name: string}} T
     * @param {T[]} all
     */
    narrow(all) {
      const found = all.filter((it) => it.name.toLowerCase().includes(input.value.toLowerCase()))
      const shown = found.slice(0, SHOWN_ROWS)
      fill(note, shown.length < all.length && `Showing ${shown.length} of ${all.length}`)
      return shown
    },
  }
}
