from explore.cuda.sources import without_comments as without_comments
