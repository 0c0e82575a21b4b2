// Consumer groups: how far each has read, and how far that is from the end.

import { get, keepFresh } from './api.js'
import { badge, card, empty, finder, h, link, showing, table } from './dom.js'
import { count, time, visible, whole } from './format.js'

/**
 * @typedef {{name: string, state: string, members: number, coordinator: number}} Summary
 * @typedef {{topic: string, partition: number, pointer: number | null, committed: number | null, start: number, end: number, frozen: boolean, lag: number, member: string | null}} Progress
 * @typedef {{summary: Summary, generation: number, members: {id: string, client: string, host: string}[], progress: Progress[]}} Group
 */

const MAX_PARTITIONS = 200

/** @param {Group} group */
const lagOf = ({ progress }) => progress.reduce((sum, it) => sum + it.lag, 0)

/** @param {string} state */
const stateBadge = (state) =>
  badge(state === 'stable' ? 'healthy' : state === 'empty' ? '' : 'under-replicated', state)

/** @param {(Summary & {lag?: number})[]} groups */
function drawGroups(groups) {
  const rows = groups.map((it) => [
    link('group', { group: it.name }, visible(it.name)),
    stateBadge(it.state),
    it.members,
    it.lag === undefined ? '–' : whole(it.lag),
    `node ${it.coordinator}`,
  ])
  if (!rows.length) return empty('No groups to show.', 'asof consume events --group readers')
  return table(['Group', 'State', '#Members', '#Lag', 'Coordinator'], rows)
}

/** @param {import('./api.js').Visit} visit */
export function groupsPage({ main, signal }) {
  /** @type {Summary[]} */
  let groups = []
  /** @type {Map<string, number | undefined>} */
  const lags = new Map()
  const list = h('div')
  const showList = showing(list, drawGroups)
  const show = () => showList(find.narrow(groups).map((it) => ({ ...it, lag: lags.get(it.name) })))
  const find = finder('Find a group', show)
  main.append(h('h1', '', 'Groups'), h('section', 'card', find.element, list))
  keepFresh(main, signal, async () => {
    groups = await get('console/api/groups', {}, signal)
    for (const { name } of find.narrow(groups)) {
      show()
      lags.set(
        name,
        await get('console/api/group', { group: name }, signal).then(lagOf, () => undefined),
      )
    }
    show()
  })
}

/** @param {Progress} it */
function progressRow({ topic, partition, pointer, committed, start, end, frozen, lag, member }) {
  const isLost = pointer !== null && (pointer < start || pointer > end) && !frozen
  const read = end > start ? ((pointer ?? start) - start) / (end - start) : 1
  return [
    link('topic', { topic, partition, offset: isLost ? null : pointer }, `${topic}/${partition}`),
    [
      h('progress', { value: read, 'aria-label': 'Read so far' }),
      frozen && badge('frozen', 'frozen'),
      isLost && badge('down', 'outside the log'),
    ],
    pointer ?? h('i', 'muted', 'none'),
    frozen ? `≥ ${end}` : end,
    h('b', lag ? '' : 'muted', whole(lag)),
    committed ? h('span', 'muted', time(committed)) : '',
    h('code', '', visible(member ?? '')),
  ]
}

/** @param {Group} group */
function drawGroup(group) {
  const { summary, generation, members, progress } = group
  if (summary.state === 'dead') return empty('There is no such group.')
  const isCut = progress.length > MAX_PARTITIONS
  const shown = isCut
    ? progress.toSorted((a, b) => b.lag - a.lag).slice(0, MAX_PARTITIONS)
    : progress
  const headings = ['Partition', 'Read', '#Pointer', '#End', '#Lag', 'Committed (UTC)', 'Member']
  const rows = members.map((it) =>
    [it.id, it.client, it.host].map((text) => h('code', '', visible(text))),
  )
  const facts = `${count(lagOf(group), 'record')} behind · generation ${generation} · coordinated by node ${summary.coordinator}`
  return [
    h('p', 'facts', stateBadge(summary.state), h('span', 'muted', facts)),
    card(
      ['Pointers', isCut && h('span', 'muted', `The ${MAX_PARTITIONS} furthest behind`)],
      table(headings, shown.map(progressRow)),
    ),
    rows.length > 0 && card('Members', table(['Member', 'Client', 'Host'], rows)),
  ]
}

/** @param {import('./api.js').Visit} visit */
export function groupPage({ main, params, signal }) {
  const [group, body] = [params.get('group') ?? '', h('div')]
  const show = showing(body, drawGroup)
  main.append(h('h1', '', visible(group)), body)
  keepFresh(main, signal, async () => show(await get('console/api/group', { group }, signal)))
}
