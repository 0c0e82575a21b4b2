// The registry's subjects, and what changed between a subject's versions. These pages ask the
// registry's own API.

import { get, keepFresh } from './api.js'
import { difference } from './diff.js'
import { address, badge, card, empty, finder, h, link, showing, table } from './dom.js'
import { count, visible } from './format.js'
import { indented } from './json.js'

/** @typedef {{version: number, id: number, schema: string, schemaType?: string, references?: {name: string, subject: string, version: number}[]}} Version */

/** @param {{name: string}[]} subjects */
function drawSubjects(subjects) {
  const rows = subjects.map(({ name }) => [link('subject', { subject: name }, visible(name))])
  return rows.length
    ? table(['Subject'], rows)
    : empty('No subjects to show.', 'asof schema register events-value event.avsc')
}

/** @param {import('./api.js').Visit} visit */
export function schemasPage({ main, signal }) {
  /** @type {{name: string}[]} */
  let subjects = []
  const list = h('div')
  const show = showing(list, drawSubjects)
  const find = finder('Find a subject', () => show(find.narrow(subjects)))
  main.append(h('h1', '', 'Schemas'), h('section', 'card', find.element, list))
  keepFresh(main, signal, async () => {
    /** @type {string[]} */
    const names = await get('subjects', {}, signal)
    subjects = names.map((name) => ({ name }))
    show(find.narrow(subjects))
  })
}

/**
 * @param {string} label
 * @param {number[]} versions
 * @param {number} chosen
 * @param {(version: string) => string} addressOf
 */
function chooser(label, versions, chosen, addressOf) {
  const options = versions.map((it) =>
    h('option', { value: it, selected: it === chosen }, it || 'nothing'),
  )
  const select = h('select', '', options)
  select.addEventListener('change', () => (location.hash = addressOf(select.value)))
  return h('label', '', label, select)
}

/**
 * @param {Version} shown
 * @param {Version | null} other
 */
function drawDifference(shown, other) {
  const lines = difference(indented((other ?? shown).schema), indented(shown.schema))
  const total = (/** @type {string} */ change) => lines.filter((it) => it.change === change).length
  const tags = /** @type {const} */ ({ same: 'span', added: 'ins', removed: 'del' })
  const text = h('pre', 'diff')
  for (const line of lines) text.append(h(tags[line.change], '', visible(line.text) || ' '))
  return [
    other && h('p', 'muted', `${count(total('added'), 'line')} added, ${total('removed')} removed`),
    text,
  ]
}

/** @param {import('./api.js').Visit} visit */
export function subjectPage({ main, params, signal }) {
  const subject = params.get('subject') ?? ''
  const name = encodeURIComponent(subject)
  main.append(h('h1', '', visible(subject)))
  keepFresh(main, signal, async () => {
    /** @type {number[]} */
    const versions = await get(`subjects/${name}/versions`, {}, signal)
    const version = Number(params.get('version') ?? versions.at(-1))
    const against = Number(params.get('against') ?? versions.findLast((it) => it < version) ?? 0)
    const fetchVersion = (/** @type {number} */ it) =>
      get(`subjects/${name}/versions/${it}`, { deleted: true }, signal)
    /** @type {[Version, Version | null, {compatibilityLevel: string} | null]} */
    const [shown, other, config] = await Promise.all([
      fetchVersion(version),
      against ? fetchVersion(against) : null,
      // It needs a right of its own, and the page can do without it.
      get(`config/${name}`, { defaultToGlobal: true }, signal).catch(() => null),
    ])
    const choosers = [
      chooser('Version', versions, version, (it) => address('subject', { subject, version: it })),
      chooser('Compared with', [0, ...versions], against, (it) =>
        address('subject', { subject, version, against: it }),
      ),
    ]
    const facts = `id ${shown.id}${config ? ` · compatibility ${config.compatibilityLevel}` : ''}`
    const references = (shown.references ?? []).map((it) => [
      h('code', '', visible(it.name)),
      link(
        'subject',
        { subject: it.subject, version: it.version },
        `${visible(it.subject)} v${it.version}`,
      ),
    ])
    main.append(
      h('p', 'facts', badge('', shown.schemaType ?? 'AVRO'), h('span', 'muted', facts)),
      h('section', 'card', h('div', 'toolbar', choosers), drawDifference(shown, other)),
    )
    if (references.length) main.append(card('References', table(['Name', 'Schema'], references)))
    return 'done'
  })
}
